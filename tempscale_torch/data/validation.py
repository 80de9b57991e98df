"""Validation of the values of logits, targets and weights.

Each rule is a `Constraint`: an interval that one value per row must lie in. Valid data costs one
`aminmax` per rule, and the first invalid row is located only if there is one.
"""

import math
import sys
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..errors import Message, Parameter
from ..numerics import get_compute_dtype, get_mask_threshold
from .logit_evidence import (
    compute_row_evidence,
    is_normalized,
    validate_logit_evidence,
    validate_probability_evidence,
)
from .row_chunk import RowChunk
from .rows import Rows, Task, build_unlabeled_rows
from .tiling import iterate_tiles

# Rounding to bfloat16 changes the sum of a soft label by less than this.
_SOFT_LABEL_SUM_TOLERANCE = 0.01
# Fewer rows of logits than this can resemble sigmoid or unnormalized probabilities by chance.
_MIN_UNLABELED_ROW_COUNT = 20
_MAX_FINITE = sys.float_info.max


class Constraint(NamedTuple):
    """A closed interval that `values` must lie in. NaN violates every constraint.

    Attributes:
        values: `(n,)`, or `(k, n)` of which the last row decides.
        requirement: The start of the error message, which `remedy` ends.
        reported_values: What the error message shows, if not `values`.
    """

    values: Tensor
    min_value: float
    max_value: float
    requirement: str
    remedy: str = ""
    reported_values: Tensor | None = None

    def find_violations(self) -> Tensor:
        """Return the `(n,)` mask of the rows that violate the constraint."""
        values = torch.atleast_2d(self.values)[-1].double()
        return ~((values >= self.min_value) & (values <= self.max_value))


def build_logit_constraint(logit_bounds: Tensor, sigmoid: bool) -> Constraint:
    """Return the constraint on the rows' largest logits. A sigmoid logit of +inf is valid."""
    if sigmoid:
        return Constraint(logit_bounds, -math.inf, math.inf, "logits must not contain NaN")
    return Constraint(logit_bounds, -math.inf, _MAX_FINITE, "logits must not contain NaN or +inf")


def build_constraints(chunk: RowChunk, logit_bounds: Tensor) -> list[Constraint]:
    """Return the constraints on the selected rows of `chunk`, ending with that on the logits.

    Every interval contains 0, which therefore can replace the values of ignored rows.
    """
    constraints = []
    if chunk.weight is not None:
        requirement = "sample_weight must be finite and non-negative"
        constraints.append(Constraint(chunk.weight, 0, _MAX_FINITE, requirement))
    if chunk.target is None:
        constraints += _build_soft_label_constraints(chunk)
    else:
        max_target = 1 if chunk.label_count else chunk.class_count - 1
        requirement = Message(
            f"target must be {'' if chunk.label_count else 'a class index '}in [0, {max_target}] "
            "or equal ",
            Parameter("ignore_index"),
        )
        constraints.append(Constraint(chunk.target, 0, max_target, requirement))
        if chunk.target.is_floating_point() and not chunk.label_count:
            constraints.append(Constraint(chunk.target.frac(), 0, 0, requirement, "", chunk.target))
    return [*constraints, build_logit_constraint(logit_bounds, chunk.label_count > 0)]


def _build_soft_label_constraints(chunk: RowChunk) -> list[Constraint]:
    assert chunk.soft is not None
    dtype = get_compute_dtype(chunk.soft.dtype)
    tiles = (tile.to(dtype) for _, tile in iterate_tiles(chunk.soft, chunk.index))
    row_min, row_sum = torch.cat([torch.stack([tile.amin(1), tile.sum(1)]) for tile in tiles], 1)
    prefix, tolerance = "target has the shape of logits, so", _SOFT_LABEL_SUM_TOLERANCE
    remedy = Message(". For multi-hot targets, use ", Parameter("task", "multilabel"))
    return [
        Constraint(row_min, 0, math.inf, f"{prefix} it must contain probabilities"),
        Constraint(
            row_sum - 1, -tolerance, tolerance, f"{prefix} each row must sum to 1", remedy, row_sum
        ),
    ]


def validate_chunk(
    rows: Rows, chunk: RowChunk, logit_bounds: Tensor, mask: Tensor | None
) -> tuple[int, float, float]:
    """Raise ValueError for the first invalid row of a chunk of `rows`, with one host sync.

    Args:
        logit_bounds: The result of `compute_logit_bounds`.
        mask: `(n,)` the rows to validate, or None for all.

    Returns:
        What the same synchronization reads: the number of validated rows, and a lower and an upper
        bound on their logits.
    """
    constraints = build_constraints(chunk, logit_bounds)
    scalars = [
        bound
        for values, *_ in constraints
        for bound in (values if mask is None else values.where(mask, 0)).aminmax()
    ]
    if mask is None:
        bounds, row_count = [scalar.item() for scalar in scalars], logit_bounds.shape[1]
    else:  # The float64 count promotes the other scalars, so that none is rounded.
        *bounds, row_count = torch.stack([*scalars, mask.sum(dtype=torch.float64)]).tolist()
    for constraint, low, high in zip(constraints, bounds[::2], bounds[1::2], strict=True):
        if not constraint.min_value <= low <= high <= constraint.max_value:
            _raise_on_violation(rows, chunk, constraint, mask)
    return int(row_count), bounds[-2], bounds[-1]


def _raise_on_violation(
    rows: Rows, chunk: RowChunk, constraint: Constraint, mask: Tensor | None = None
) -> None:
    """Raise ValueError with the index and value of the first row that violates `constraint`."""
    violations = constraint.find_violations()
    if not len(invalid_indices := (violations if mask is None else violations & mask).nonzero()):
        return
    first_index = int(invalid_indices[0])
    flat_index = chunk.start + (
        first_index if chunk.index is None else int(chunk.index[first_index])
    )
    row_index = [int(index) for index in np.unravel_index(flat_index, rows.shape)]
    row_index[0] += rows.offset
    if rows.task == "binary":
        row_index.pop()
    if rows.task == "causal_lm" and not constraint.requirement.startswith("logits"):
        row_index[-1] += 1
    values = constraint.values if constraint.reported_values is None else constraint.reported_values
    value = torch.atleast_2d(values)[-1, first_index].item()
    location = row_index[0] if len(row_index) == 1 else tuple(row_index)
    raise ValueError(
        Message(constraint.requirement, f", got {value:g} in row {location}", constraint.remedy)
    )


def is_known_valid(rows: Rows) -> bool:
    """Return True if a fast check, for unweighted int64 targets on a CPU, finds `rows` valid."""
    logits, target = rows.logits, rows.target
    is_supported = logits.is_cpu and target.dtype == torch.long and rows.weight is None
    if not is_supported or rows.has_soft_labels or not target.numel():
        return False
    low, high = target.aminmax()
    max_target = 1 if rows.sigmoid else logits.shape[-1] - 1
    return low.item() >= 0 and high.item() <= max_target and logits.amax().item() < math.inf


def validate_dataset(row_count: float, logit_evidence: float, sigmoid: bool) -> None:
    """Raise ValueError if the whole dataset has no rows, or contains probabilities."""
    if not row_count:
        raise ValueError(
            "no rows are left: the data is empty, or every row is ignored, has weight 0 "
            "or has a masked target class"
        )
    validate_logit_evidence(logit_evidence, sigmoid)


def validate_logits(logits: Tensor, task: Task, class_dim: int, are_probabilities: bool) -> None:
    """Raise ValueError unless every row of `logits`, which have no target, is a distribution.

    Args:
        are_probabilities: Whether `logits` is declared to contain probabilities instead.
    """
    rows = build_unlabeled_rows(logits, task, class_dim)
    if not rows.logits.numel():
        raise ValueError(f"logits is empty: its shape is {tuple(logits.shape)}")
    chunk = RowChunk(rows.logits.reshape(-1, 1) if rows.sigmoid else rows.logits)
    row_max = chunk.logits.amax(-1).reshape(-1)
    _raise_on_violation(rows, chunk, build_logit_constraint(row_max, rows.sigmoid))
    evidence = compute_row_evidence(chunk.logits, None, rows.sigmoid).sum().item()
    if are_probabilities:
        validate_probability_evidence(evidence, rows.sigmoid)
    if not rows.sigmoid:
        max_masked = 0 if are_probabilities else get_mask_threshold(row_max.dtype)
        requirement = "logits must not have a row in which every class is masked"
        constraint = Constraint(row_max, math.nextafter(max_masked, 1), math.inf, requirement)
        _raise_on_violation(rows, chunk, constraint)
    if not are_probabilities and (
        len(row_max) >= _MIN_UNLABELED_ROW_COUNT
        or (not rows.sigmoid and is_normalized(chunk.logits))
    ):
        validate_logit_evidence(evidence, rows.sigmoid)
