"""Detection of probabilities that were passed as logits, and conversion of declared ones.

Each row gets a score, and the data is accepted as logits if the sum of the scores is positive. The
sum is independent of how the rows are batched. The first rule that matches a row applies:

1. A row that cannot be probabilities is conclusive. It has a negative value, or its sum is neither
   at most 1 (label-token probabilities omit the rest of the vocabulary) nor 100 (percentages).
2. A row with at most one nonzero value, such as `[z, 0]`, is almost neutral unless that value is 1.
3. A row in the narrow range of cosine similarities, or 100 times those, counts for logits unless it
   is normalized. Label-token probabilities span orders of magnitude instead.
4. Any other row counts for probabilities, and outweighs three rows of rule 3.
"""

import torch
from torch import Tensor

from ..errors import Message, Parameter
from ..numerics import get_compute_dtype
from .rows import SIGMOID_TASKS, Task
from .tiling import iterate_tiles

CONCLUSIVE_SCORE, NEUTRAL_SCORE, COSINE_SCORE, PROBABILITY_SCORE = 1e18, 1e-6, 1.0, -3.0
# Probabilities that were saved with two decimals sum to 1 within this tolerance.
ROUNDED_SUM_TOLERANCE = 0.1
# Probabilities in bfloat16 sum to 1 within this tolerance.
NORMALIZED_SUM_TOLERANCE = 0.004
MIN_COSINE, MAX_COSINE = 0.05, 0.45
# Saved sigmoid probabilities can exceed 1 by rounding.
MAX_SIGMOID_PROBABILITY = 1 + 1e-4


def compute_row_evidence(logits: Tensor, index: Tensor | None, sigmoid: bool) -> Tensor:
    """Return the `(n,)` float64 scores of the rows of `logits` in `index`, or of all rows.

    Args:
        logits: `(..., C)`, or `(rows, 1)` if `sigmoid`.
    """
    score_tile = _score_sigmoid_tile if sigmoid else _score_softmax_tile
    return torch.cat([score_tile(tile) for _, tile in iterate_tiles(logits, index)]).double()


def _score_sigmoid_tile(tile: Tensor) -> Tensor:
    is_probability = (tile[:, 0] >= 0) & (tile[:, 0] <= MAX_SIGMOID_PROBABILITY)
    return torch.where(is_probability, PROBABILITY_SCORE, CONCLUSIVE_SCORE)


def _score_softmax_tile(tile: Tensor) -> Tensor:
    row_min, row_max = tile.amin(1), tile.amax(1)
    row_sum = tile.sum(1, dtype=get_compute_dtype(tile.dtype))
    unit = torch.where(row_sum > 1 + ROUNDED_SUM_TOLERANCE, 100.0, 1.0)
    sum_error = (row_sum / unit - 1).abs()
    can_be_probabilities = (row_min >= 0) & ((unit == 1) | (sum_error <= ROUNDED_SUM_TOLERANCE))
    is_in_cosine_range = (row_min >= MIN_COSINE * unit) & (row_max <= MAX_COSINE * unit)
    is_cosine = is_in_cosine_range & (sum_error > NORMALIZED_SUM_TOLERANCE)
    scores = torch.where(is_cosine, COSINE_SCORE, PROBABILITY_SCORE)
    scores = scores.where((row_sum != row_max) | (row_max == 1), NEUTRAL_SCORE)
    return scores.where(can_be_probabilities, CONCLUSIVE_SCORE)


def is_normalized(values: Tensor) -> bool:
    """Return whether every row of `(..., C)` values sums to 1, or every row to 100."""
    sums = values.sum(-1, dtype=torch.float64)
    return any((sums / unit - 1).abs().max() <= NORMALIZED_SUM_TOLERANCE for unit in (1, 100))


def validate_logit_evidence(logit_evidence: float, sigmoid: bool) -> None:
    """Raise ValueError unless `logit_evidence`, the sum of the scores of all rows, is positive."""
    if logit_evidence > 0:
        return
    if sigmoid:
        symptom, conversion = "every value is in [0, 1]", "torch.logit(probs)"
        override = "multiply them by 100 when you fit and when you apply the result"
    else:
        symptom = "every row is non-negative and sums to at most 1, or to 100"
        conversion = "probs.log()"
        override = "subtract a constant, as in logits - logits.max(), which has the same softmax"
    raise ValueError(
        Message(
            f"logits looks like probabilities: {symptom}. Pass ",
            Parameter("probs", python_text=f"{conversion} instead"),
            f". If the values are logits, such as cosine similarities, {override}",
        )
    )


def validate_probability_evidence(logit_evidence: float, sigmoid: bool) -> None:
    """Raise ValueError if `logit_evidence` includes a row that cannot be probabilities."""
    if logit_evidence > CONCLUSIVE_SCORE / 2:
        sum_requirement = Message(
            " and sum to at most 1 in each row, or be percentages that sum to 100. For "
            "independent labels, use ",
            Parameter("task", "multilabel"),
        )
        raise ValueError(
            Message("probabilities must be in [0, 1]", "" if sigmoid else sum_requirement)
        )


def compute_logits(probs: Tensor, task: Task) -> Tensor:
    """Return the logits of `probs`: -inf for 0 and, in a sigmoid task, +inf for 1.

    Softmax rows may have any positive sum, because the softmax of their logarithms normalizes them.
    """
    probs = probs.to(get_compute_dtype(probs.dtype))
    return probs.clamp(max=1).logit() if task in SIGMOID_TASKS else probs.log()
