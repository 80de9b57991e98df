"""The design effect: how correlated the errors within an example are, as for an image's pixels.

1. Center each row's residual, such as its confidence minus its outcome, on the mean of all rows.
2. Sum the weighted residuals within each example, and square the sums. For independent rows the
   total is about the sum of the rows' own squares. For m copies of each row it is m times that.
3. This ratio is the design effect: the number of rows that are equivalent to one independent row.
   It applies only if it is significantly above 1, so that independent rows give the same result in
   any shape.

The mean is known only after the last block. With r a weighted residual and w its weight, the
tables therefore contain the sums of `r^2`, `r * w` and `w^2`, which give the squares for any mean.
"""

import math
from collections.abc import Iterable

import numpy as np
import torch
from torch import Tensor

from .accumulator import Accumulator
from .block import Block
from .row_chunk import RowChunk, SplitExampleReducer

# The design effect applies if it exceeds 1 by this many standard errors.
_MIN_Z_SCORE = 5


def has_multiple_rows_per_example(chunk: RowChunk) -> bool:
    """Return whether an example has several rows. The labels of one input count as one row."""
    return chunk.rows_per_example > max(chunk.label_count, 1)


class DesignEffectAccumulator:
    """Computes the tables that `compute_design_effect` reads, for blocks in row order."""

    def __init__(self) -> None:
        self._example_reducer = SplitExampleReducer(_sum_example_products)

    def compute_tables(self, chunk: RowChunk, terms: Tensor) -> dict[str, Tensor]:
        """Return the tables of `chunk` from `terms`, `(2, n)`: weighted residuals and weights."""
        example_sums = chunk.sum_by_example(terms)[..., None]
        return {
            "row_products": _sum_products(terms[..., None]),
            "example_products": self._example_reducer.compute_increment(chunk, example_sums),
        }

    def add_tiles(
        self, accumulator: Accumulator, block: Block, tiles: Iterable[tuple[Tensor, Tensor]]
    ) -> None:
        """Add the tables of `block` to `accumulator`.

        Args:
            tiles: For each tile of `iterate_dense_tiles`, the `(n, k)` weighted residuals and the
                weights, which broadcast to that shape.
        """
        row_indices = block.get_indices()
        if block.label_count:  # A row of a dense tile contains all labels of one input.
            row_indices = torch.arange(
                0, block.total_row_count, block.label_count, device=row_indices.device
            )
        example_indices = row_indices // block.rows_per_example
        example_count = math.ceil(block.total_row_count / block.rows_per_example)
        example_sums = None
        for residuals, weights in tiles:
            terms = torch.stack([residuals, weights.expand_as(residuals)])
            accumulator.accumulate_tensors({"row_products": _sum_products(terms)})
            if example_sums is None:
                example_sums = terms.new_zeros(2, example_count, residuals.shape[1])
            example_sums.index_add_(1, example_indices[: len(residuals)], terms)
            example_indices = example_indices[len(residuals) :]
        increment = self._example_reducer.compute_increment(block, example_sums)
        accumulator.accumulate_tensors({"example_products": increment})


def _sum_products(terms: Tensor) -> Tensor:
    """Return the `(4, k)` sums of `r^2`, `r * w`, `w * r` and `w^2` over `(2, n, k)` terms."""
    return (terms[:, None] * terms).sum(2).flatten(0, 1)


def _sum_example_products(terms: Tensor) -> Tensor:
    """Return `_sum_products`, followed by the sums of r and of w, and the count of nonzero w."""
    return torch.cat([_sum_products(terms), terms.sum(1), terms[1:].sign().sum(1)])


def compute_design_effect(accumulator: Accumulator) -> float:
    """Return the design effect, which is at least 1, and 1 if no example has several rows."""
    if (example_products := accumulator.tables.get("example_products")) is None:
        return 1.0
    residual_sum, weight_sum, example_count = example_products[4:]
    mean = residual_sum / np.maximum(weight_sum, 1e-300)
    coefficients = np.stack([np.ones_like(mean), -mean, -mean, mean**2])
    row_squares = float((coefficients * accumulator.tables["row_products"]).sum())
    example_squares = float((coefficients * example_products[:4]).sum())
    min_ratio = 1 + _MIN_Z_SCORE * math.sqrt(2 / max(example_count.max(), 1))
    return example_squares / row_squares if example_squares > min_ratio * row_squares > 0 else 1.0
