"""Held-out NLL, ECE and fit time of the scalers on real logits, against their peers.

usage: methods.py [quality] [times] [few_rows] [IMAGE.png]

Without arguments it prints all three tables. IMAGE.png receives the diagram of docs/methods.md.
"""

import itertools
import math
import sys
import warnings
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from common import (
    create_classifier_logits,
    format_comparison,
    format_time,
    get_data_directory,
    import_probmetrics,
    measure_median_times,
    print_header,
    print_row,
)
from sklearn.linear_model import LogisticRegression
from torch import Tensor
from torch.nn import functional as F

from tempscale_torch import CalibrationWarning, NoOptimumError, evaluate, plot_reliability
from tempscale_torch.fitting.methods import METHODS
from tempscale_torch.scalers.factory import create_scaler

Split = tuple[Tensor, Tensor]
PEERS = ("ETS", "svs", "sms", "logistic")
# A method is skipped above its class count, where a fit takes seconds to minutes.
MAX_CLASS_COUNTS = {"matrix": 100, "sms": 50, "logistic": 50}
PROMPTED_SETS = ("agnews_gpt2", "sst2_gpt2")
# The median on a prompted set varies more between draws than a ratio on the other sets does.
PROMPTED_DRAW_COUNT, OTHER_DRAW_COUNT = 101, 15


@cache
def load_real_sets() -> dict[str, tuple[Split, Split]]:
    """Return the validation and test splits of each set of logits."""
    splits = {}
    for path in sorted(get_data_directory().glob("*logits/*.npz"), key=lambda path: path.name):
        if "logits" in (file := np.load(path)):
            logits, target = torch.tensor(file["logits"]).float(), torch.tensor(file["labels"])
            is_validation = torch.tensor(file["is_val"])
            validation, test = (
                (logits[mask], target[mask].long()) for mask in (is_validation, ~is_validation)
            )
            splits[path.stem] = validation, test
    return splits


def is_supported(method: str, split: Split) -> bool:
    return split[0].shape[1] <= MAX_CLASS_COUNTS.get(method, math.inf)


def convert_peer_input(peer: str, logits: Tensor) -> np.ndarray:
    return (logits.double() if peer == "logistic" else logits.double().softmax(1)).numpy()


def prepare_fit(method: Any, split: Split) -> Callable[[], Any]:
    """Return a function that fits `method`. The conversion of a peer's input is not part of it."""
    logits, target = split
    if method in METHODS:
        return lambda: create_scaler(method, logits.shape[1]).fit_logits(logits, target)
    inputs = convert_peer_input(method, logits), target.numpy()
    if method == "logistic":
        return lambda: LogisticRegression(max_iter=1000).fit(*inputs)
    calibrators = import_probmetrics("calibrators")
    if method == "ETS":
        return lambda: calibrators.ETSCalibrator().fit(*inputs)
    return lambda: calibrators.get_calibrator(method).fit(*inputs)


@torch.no_grad()
def predict_logits(method: str, validation: Split, logits: Tensor) -> Tensor:
    """Fit `method` on `validation`, and calibrate `logits`."""
    calibrator = prepare_fit(method, validation)()
    if method in METHODS:
        return calibrator(logits)
    return torch.as_tensor(calibrator.predict_proba(convert_peer_input(method, logits))).log()


def print_quality() -> None:
    methods = (*METHODS, *PEERS)
    print_header("set", "rows x classes", "none", *methods)
    ratios: dict[str, list[tuple[float, float]]] = {method: [] for method in methods}
    for name, (validation, (logits, target)) in load_real_sets().items():
        reports = {"none": evaluate(logits, target)}
        for method in filter(partial(is_supported, split=validation), methods):
            report = reports[method] = evaluate(predict_logits(method, validation, logits), target)
            baseline = reports["temperature"]
            ratios[method].append((report.nll / baseline.nll, report.ece / baseline.ece))
        cells = {key: f"{value.nll:.4f}; {100 * value.ece:.1f}" for key, value in reports.items()}
        shape = "{:,} x {:,}".format(*validation[0].shape)
        print_row(name, shape, *(cells.get(method, "") for method in ("none", *methods)))
    means = (np.exp(np.log(pairs).mean(0)) for pairs in ratios.values())
    print_row(
        "geometric mean over temperature", "", "", *(f"{nll:.3f}; {ece:.2f}" for nll, ece in means)
    )


def print_times() -> None:
    pairs = (("adaptive", "ETS"), ("vector", "svs"), ("matrix", "sms"), ("bias", "logistic"))
    print_header("set", *itertools.chain(*pairs))
    for name, (validation, _) in load_real_sets().items():
        cells = []
        for method, peer in pairs:
            if not is_supported(peer, validation):
                cells += ["", ""]
                continue
            seconds, peer_seconds = measure_median_times(
                prepare_fit(method, validation),
                prepare_fit(peer, validation),
                seconds_per_round=0.05,
            )
            cells += [format_time(seconds), format_comparison(peer_seconds, seconds)]
        print_row(name, *cells)
    fit = prepare_fit("adaptive", create_classifier_logits(25000, 1000))
    seconds = measure_median_times(fit, round_count=1)[0]
    print_row("25,000 x 1,000, synthetic", format_time(seconds), *[""] * 7)


def compute_subsample_nlls(name: str, method: str, row_count: int) -> np.ndarray:
    """Return the held-out NLL after a fit on each random subsample, or inf where the fit fails."""
    (logits, target), (test_logits, test_target) = load_real_sets()[name]
    nlls = np.full(PROMPTED_DRAW_COUNT if name in PROMPTED_SETS else OTHER_DRAW_COUNT, math.inf)
    for seed in range(len(nlls)):
        rows = torch.randperm(len(target), generator=torch.Generator().manual_seed(seed))[
            :row_count
        ]
        try:
            calibrated = predict_logits(method, (logits[rows], target[rows]), test_logits)
        except NoOptimumError:
            continue
        if calibrated.shape == test_logits.shape:  # scikit-learn drops an absent class.
            nlls[seed] = F.cross_entropy(calibrated, test_target).item()
    return nlls


def print_few_rows() -> None:
    methods = ("temperature", "bias", "vector", "matrix", "logistic")
    print_header("median held-out NLL", "rows", *methods)
    for name, row_count in itertools.product(PROMPTED_SETS, (32, 100)):
        medians = (np.median(compute_subsample_nlls(name, method, row_count)) for method in methods)
        print_row(name, row_count, *(f"{median:.3f}" for median in medians))

    print_header("other sets, over temperature: worst median; worst draw", *METHODS[1:])
    for row_count in (32, 100):
        ratios: dict[str, list[np.ndarray]] = {method: [] for method in METHODS[1:]}
        for name in load_real_sets().keys() - PROMPTED_SETS:
            baseline = compute_subsample_nlls(name, "temperature", row_count)
            for method in filter(partial(is_supported, split=load_real_sets()[name][0]), ratios):
                ratios[method].append(compute_subsample_nlls(name, method, row_count) / baseline)
        cells = (
            f"{np.median(values, 1).max():.3f}; {np.max(values):.3f}" for values in ratios.values()
        )
        print_row(f"{row_count} rows", *cells)


def save_diagram(path: str) -> None:
    validation, (logits, target) = load_real_sets()["cifar100_wideresnet"]
    ax = None
    for method, label in (("temperature", "One T"), ("adaptive", "Adaptive")):
        report = evaluate(predict_logits(method, validation, logits), target)
        ax = plot_reliability(report, ax=ax, label=label)
    ax.figure.savefig(path, dpi=130)


def main(arguments: list[str]) -> None:
    warnings.simplefilter("ignore", CalibrationWarning)
    tables = {"quality": print_quality, "times": print_times, "few_rows": print_few_rows}
    for argument in arguments or tables:
        if argument.endswith(".png"):
            save_diagram(argument)
        else:
            tables[argument]()


if __name__ == "__main__":
    main(sys.argv[1:])
