"""Conversion of the metric states of releases 0.1.0 and 0.2.0.

Both stored one float64 vector, "sums", whose last element was a checksum of the settings.
"""

import sys
from types import ModuleType, SimpleNamespace

import numpy as np

from .numerics import Float64Array

# A metric pickled by 0.2.0 contains its pending batches, as instances of these two classes.
for _module_name, _class_name in (("joining", "Joiner"), ("rows", "Rows")):
    _module = ModuleType(f"{__package__}.rows.{_module_name}")
    setattr(_module, _class_name, SimpleNamespace)
    sys.modules[_module.__name__] = _module

_GRID_SIZE, _MIN_BETA, _BUCKET_COUNT, _MARGIN_BIN_COUNT = 1153, 2.0**-18, 22, 6144
_SIZES_0_1_0 = (6, 1, 3 * _GRID_SIZE, 2 * _MARGIN_BIN_COUNT)
_SIZES_0_2_0 = (
    2 * _MARGIN_BIN_COUNT,
    2 * (_BUCKET_COUNT + 1),
    512,
    _BUCKET_COUNT * (9 + 1 + 3 * _GRID_SIZE),
    2 * 1024,
    2,
)


def unpack_calibration_metrics(sums: Float64Array) -> dict[str, Float64Array]:
    """Return the states of `CalibrationMetrics`, which both releases packed alike."""
    names = ("row_count", "logit_evidence", "nll_sum", "brier_sum", "correct_sum")
    return dict(zip(names, sums[:5], strict=True)) | {"bin_sums": sums[5:-1].reshape(4, -1)}


def unpack_optimal_temperature(sums: Float64Array) -> dict[str, Float64Array]:
    """Return the states of `OptimalTemperature` that the release had."""
    if len(sums) == sum(_SIZES_0_1_0) + 1:
        sums = _convert_0_1_0_to_0_2_0(sums)
    margins, bucket_sums, margin_counts, buckets, label_counts, class_sums, _ = np.split(
        sums, np.cumsum(_SIZES_0_2_0)
    )
    buckets = buckets.reshape(_BUCKET_COUNT, -1)
    bin_centers = np.exp2((np.arange(512) + 0.5) / 8 - 32)
    class_count_sum, batch_count = class_sums
    return {
        "totals": buckets[:, :9],
        "unscaled_log_z": buckets[:, 9],
        "grid_sums": buckets[:, 10:].reshape(_BUCKET_COUNT, 3, -1),
        "margins": margins.reshape(2, -1),
        "bucket_sums": bucket_sums.reshape(2, -1),
        "sampled_margins": np.stack([margin_counts, margin_counts * bin_centers]),
        "label_counts": label_counts.reshape(2, -1),
        "class_count": np.ceil(class_count_sum / max(batch_count, 1)),
    }


def _convert_0_1_0_to_0_2_0(sums: Float64Array) -> Float64Array:
    """Convert the vector of 0.1.0, which had the margins and one bucket with six totals."""
    totals, unscaled_log_z, grid_sums, margins, _ = np.split(sums, np.cumsum(_SIZES_0_1_0))
    row_count, excluded_row_count = totals[:2]
    uniform_loss = grid_sums[0] + _MIN_BETA * grid_sums[_GRID_SIZE]  # Extrapolated to beta = 0.
    bucket = np.hstack([totals, uniform_loss, row_count, 0, unscaled_log_z, grid_sums])
    converted = np.zeros(sum(_SIZES_0_2_0) + 1)
    new_margins, bucket_sums, _, buckets, *_ = np.split(converted, np.cumsum(_SIZES_0_2_0))
    new_margins[:], buckets[: len(bucket)] = margins, bucket
    bucket_sums[[0, _BUCKET_COUNT]] = row_count, excluded_row_count
    return converted
