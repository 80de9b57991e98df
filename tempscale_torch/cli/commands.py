"""The commands. Each returns its output, and a description of the check that failed, if any."""

import json
from contextlib import suppress
from dataclasses import replace
from typing import Any

import torch

import tempscale_torch as api

from ..data.block_builder import iterate_blocks, validate_probabilities
from ..data.logit_evidence import compute_logits
from ..data.rows import SIGMOID_TASKS, build_rows, build_unlabeled_rows
from ..data.validation import validate_logits
from ..evaluation.accumulator import validate_bin_count
from ..formatting import format_table
from ..sampling.settings import ORDERS
from ..scalers.base import Scaler
from ..scalers.factory import create_scaler
from ..scalers.serialization import InputSchema
from . import outputs
from .column_selection import COLUMNS_REMEDY
from .error_messages import print_diagnostic
from .inputs import InputData, read_inputs
from .parser import Options

_THRESHOLD_GOALS = {"accuracy", "precision", "recall"}
_Result = tuple[str, str | None]


def run_fit(options: Options) -> _Result:
    """Fit a scaler, report its metrics on the same rows, and save it if requested."""
    if options.explicit_names & _THRESHOLD_GOALS and (
        options.cross_validate or options.method != "temperature"
    ):
        raise ValueError(
            "a threshold's guarantee does not hold on the rows that a method was selected or "
            "fitted on. Save the scaler, and run evaluate --scaler on other rows"
        )
    rows, layout = _get_arguments(data := _load_data(options, InputSchema()), options)
    class_count, comparison = _count_classes(data, options), None
    if options.cross_validate:
        scaler = (comparison := api.cross_validate(**rows, **layout, n_bins=options.bins)).scaler()
    if not (comparison and options.save):
        # Biased logits can lack an optimal temperature, and still have a recommended affine fit.
        with suppress(*[api.NoOptimumError] if comparison else []):
            scaler = create_scaler(options.method, class_count, **layout).fit_logits(**rows)
    result = _build_report(scaler, data, options, fit=scaler.result, cross_validation=comparison)
    if options.save:
        scaler.input_schema = InputSchema(
            class_count, data.class_names, "probabilities" if data.are_probabilities else "logits"
        )
        scaler.save(options.save)
    return result


def run_evaluate(options: Options) -> _Result:
    """Report the metrics before and after a saved scaler or a given temperature."""
    if not 0 <= options.max_ece <= 1:
        raise ValueError(f"--max-ece must be between 0 and 1, got {options.max_ece}")
    scaler, options = _load_scaler(options)
    return _build_report(scaler, _load_data(options, scaler.input_schema), options)


@torch.no_grad()
def run_apply(options: Options) -> _Result:
    """Write the calibrated probabilities of unlabeled logits."""
    scaler, options = _load_scaler(options)
    data = _load_data(options, scaler.input_schema)
    logits = torch.atleast_1d(scaler(data.values))
    probs = logits.sigmoid() if options.task in SIGMOID_TASKS else logits.softmax(options.class_dim)
    classes = data.class_names or scaler.input_schema.class_names or ()
    outputs.write_probs(probs.numpy(), classes, data.table, options)
    shape = " x ".join(map("{:,}".format, probs.shape))
    return f"wrote {shape} probabilities to {options.output}", None


def run_explore(options: Options) -> _Result:
    """Tabulate the probabilities, the NLL and the top-p set at each temperature."""
    logits = torch.tensor(options.logits, dtype=torch.float64)
    if not 0 <= options.target < len(logits):
        raise ValueError(f"--target must be from 0 to {len(logits) - 1}, got {options.target}")
    rows = [["T", *map("p({})".format, range(len(logits))), f"NLL({options.target})", *ORDERS]]
    for temperature in options.temperatures:
        log_probs = api.log_probs(logits, temperature)
        probs = [f"{probability:.4f}" for probability in log_probs.exp()]
        rows.append([f"{temperature:g}", *probs, f"{log_probs[options.target].abs():.5g}"])
        for value in (temperature, 1.0):  # A temperature applied last filters at 1.
            filtered = api.sampling_probs(logits, temperature=value, top_p=options.top_p)
            rows[-1].append(",".join(map(str, filtered.nonzero()[:, 0].tolist())))
    caption = f"The last two columns list the tokens that top-p {options.top_p:g} keeps."
    return f"{format_table(rows)}\n\n{caption}", None


def _load_scaler(options: Options) -> tuple[Scaler, Options]:
    """Return the saved scaler or one for `-T`, and `options` updated with its settings."""
    settings: dict[str, Any] = {"task": options.task, "class_dim": options.class_dim}
    if options.scaler is None:
        return api.TemperatureScaler(temperature=options.temperature, **settings), options
    scaler = api.load_scaler(options.scaler)
    for name in options.explicit_names & set(settings):
        if (saved := getattr(scaler, name)) != settings[name]:
            raise ValueError(f"the scaler was fitted with --{name.replace('_', '-')} {saved}")
    names = {*settings, "ignore_index", "temperature"} - options.explicit_names
    probs = options.probs or scaler.input_schema.input_kind == "probabilities"
    return scaler, replace(options, probs=probs, **{name: getattr(scaler, name) for name in names})


def _load_data(options: Options, schema: InputSchema) -> InputData:
    """Read the input files, check them against `schema`, and convert probabilities to logits."""
    outputs.validate_output_paths(options)
    validate_bin_count(options.bins)
    data = read_inputs(options, schema)
    class_count, saved_names = _count_classes(data, options), schema.class_names or ()
    expected = 1 if options.task == "binary" else schema.class_count or class_count
    if class_count != expected:
        raise ValueError(
            f"the scaler takes {expected:,} logits per row, but {options.file} has {class_count:,}"
            + (f". {COLUMNS_REMEDY}" if data.table else "")
        )
    if data.class_names != saved_names and set(data.class_names or [""]) == set(saved_names):
        raise ValueError(f"--columns must list the classes in the scaler's order: {saved_names}")
    if (are_probs := data.are_probabilities) and schema.input_kind == "logits":
        raise ValueError("the scaler was fitted on logits, not probabilities. Refit with --probs")
    values = data.values if data.values.is_floating_point() else data.values.double()
    rows, layout = _get_arguments(data, options)
    try:
        if data.labels is None:
            validate_logits(values, **layout, are_probabilities=are_probs)
        elif are_probs:
            validate_probabilities(build_rows(**rows, **layout))
    except ValueError as error:
        if schema.input_kind:
            error.add_note(f"The scaler was fitted on {schema.input_kind}")
        raise
    return data._replace(values=compute_logits(values, options.task) if are_probs else values)


def _count_classes(data: InputData, options: Options) -> int:
    if options.task == "binary" and data.table:  # Each column would be read as more rows.
        return data.values.shape[-1]
    return build_unlabeled_rows(data.values, options.task, options.class_dim).logits.shape[-1]


def _get_arguments(data: InputData, options: Options) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the library's keyword arguments for the rows, and those that a scaler stores."""
    rows = {"logits": data.values, "target": data.labels, "sample_weight": data.weights}
    layout = {"task": options.task, "class_dim": options.class_dim}
    return rows | {"ignore_index": options.ignore_index}, layout


@torch.no_grad()
def _build_report(scaler: Scaler, data: InputData, options: Options, **sections: Any) -> _Result:
    """Evaluate `scaler` on `data`, and format the reports together with the other `sections`."""
    rows, layout = _get_arguments(data, options)
    before, after = scaler.evaluate_logits(**rows, n_bins=options.bins)
    blocks = iterate_blocks(build_rows(**rows, **layout)) if before.nll == torch.inf else ()
    if impossible_count := sum(int(block.target_gap.isinf().sum()) for block in blocks):
        print_diagnostic(
            "warning", f"the NLL is inf: the target has probability 0 in {impossible_count:,} rows"
        )
    temperature = scaler.result.temperature if scaler.result else options.temperature
    is_temperature = scaler.method == "temperature"
    if goal := {name: getattr(options, name) for name in options.explicit_names & _THRESHOLD_GOALS}:
        rows |= {"temperature": temperature} if is_temperature else {"logits": scaler(data.values)}
        sections["threshold"] = api.select_threshold(**rows, **layout, **goal, level=options.level)
    label = f"T = {temperature:#.5g}" if is_temperature else scaler.method
    reports = {"T = 1": before} | ({} if is_temperature and temperature == 1 else {label: after})
    if options.plot:
        outputs.write_plot(reports, options.plot)
    failed_check = f"ECE {after.ece:.5g} exceeds --max-ece" if after.ece > options.max_ece else None
    if not options.json:
        texts = [sections.pop("fit", None), outputs.format_reports(reports, data.class_names)]
        return "\n\n".join(map(str, filter(None, [*texts, *sections.values()]))), failed_check
    content = {
        "format": 1,  # Adding a key does not change this version.
        "method": scaler.method,
        "temperature": temperature if is_temperature else None,
        "classes": data.class_names,
        "n_impossible": impossible_count,
        "before": before.to_dict(),
        "after": after.to_dict(),
        **{name: section.to_dict() for name, section in sections.items() if section},
    }
    # Strict JSON has no infinity or NaN, so they become null.
    return json.dumps(json.loads(json.dumps(content), parse_constant=lambda _: None)), failed_check
