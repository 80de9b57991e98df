"""The time and error of `fit_temperature`, and the time of `evaluate`, against peers on the CPU."""

from functools import partial

import torch
from common import (
    compute_exact_temperature,
    compute_model_logits,
    create_classifier_logits,
    evaluate_with_torchmetrics,
    fit_with_lbfgs,
    format_comparison,
    format_time,
    import_probmetrics,
    measure_median_times,
    print_header,
    print_row,
)
from sklearn.calibration import _TemperatureScaling
from torch import Tensor

from tempscale_torch import evaluate, fit_temperature

calibrators, distributions = import_probmetrics("calibrators"), import_probmetrics("distributions")


def fit_with_probmetrics(logits: Tensor, target: Tensor) -> float:
    calibrator = calibrators.get_calibrator("temp-scaling")
    return 1 / calibrator.fit_torch(distributions.CategoricalLogits(logits), target).invtemp_


def fit_with_scikit_learn(logits: Tensor, target: Tensor) -> float:
    return 1 / float(_TemperatureScaling().fit(logits.numpy(), target.numpy()).beta_)


FIT_FUNCTIONS = {
    "fit_temperature": lambda logits, target: fit_temperature(logits, target).temperature,
    "probmetrics": fit_with_probmetrics,
    "scikit-learn": fit_with_scikit_learn,
    "autograd LBFGS": fit_with_lbfgs,
}


def compare_fits(case_name: str, logits: Tensor, target: Tensor) -> None:
    """Print each function's time, and the relative error of its T from the float64 optimum."""
    temperatures: dict[str, float] = {}

    def run_fit(name: str) -> None:
        temperatures[name] = FIT_FUNCTIONS[name](logits, target)

    # The peers take seconds per call on large logits.
    round_count = 1 if logits.numel() > 1e7 else 3
    seconds, *peer_times = measure_median_times(
        *(partial(run_fit, name) for name in FIT_FUNCTIONS), round_count=round_count
    )
    exact = compute_exact_temperature(logits, target, temperatures["fit_temperature"])
    times = [format_time(seconds), *(format_comparison(peer, seconds) for peer in peer_times)]
    errors = [abs(temperature / exact - 1) for temperature in temperatures.values()]
    print_row(case_name, *map("{}; {:.0e}".format, times, errors))


def main() -> None:
    print_header("rows x classes", *FIT_FUNCTIONS)
    for shape in [(5000, 10), (10000, 100), (25000, 1000), (1000000, 4)]:
        compare_fits("{:,} x {:,}".format(*shape), *create_classifier_logits(*shape))
    compare_fits("1,024 x 50,257 (GPT-2)", *compute_model_logits("openai-community/gpt2"))

    data = create_classifier_logits(25000, 1000)
    print_header("rows x classes", "evaluate", "torchmetrics' ECE, with NLL and Brier in PyTorch")
    seconds, peer_seconds = measure_median_times(
        partial(evaluate, *data), partial(evaluate_with_torchmetrics, *data)
    )
    print_row("25,000 x 1,000", format_time(seconds), format_comparison(peer_seconds, seconds))


if __name__ == "__main__":
    torch.manual_seed(0)
    main()
