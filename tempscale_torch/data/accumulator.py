"""Named tables of sums over rows, which are additive across batches and ranks."""

from collections.abc import Hashable, Mapping
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from ..numerics import Float64Array


class Accumulator:
    """Named tables whose value does not depend on the order or grouping of the rows.

    Attributes:
        tables: Float64 arrays, which are summed, or lists, which are concatenated. An array with
            one column per class is padded with zeros if a later batch has more classes.
    """

    def __init__(self) -> None:
        self.tables: dict[Hashable, Any] = {}

    def accumulate(self, name: Hashable, table: Float64Array | list[Any]) -> None:
        """Add `table` to the table called `name`, which is initially zero."""
        total = self.tables.get(name)
        if total is None:
            self.tables[name] = table.copy()
        elif isinstance(table, list):
            total += table
        else:
            if (missing_count := table.shape[-1] - total.shape[-1]) > 0:
                padding = [(0, 0)] * (total.ndim - 1) + [(0, missing_count)]
                total = self.tables[name] = np.pad(total, padding)
            total[..., : table.shape[-1]] += table

    def accumulate_tensors(self, tensors: Mapping[Any, Tensor]) -> None:
        """Add float64 tensors to the tables of the same names, with one host synchronization."""
        values = torch.cat([tensor.flatten() for tensor in tensors.values()]).cpu().numpy()
        for name, tensor in tensors.items():
            self.accumulate(name, values[: tensor.numel()].reshape(tensor.shape))
            values = values[tensor.numel() :]

    def merge_tables(self, other: "Accumulator") -> Self:
        """Add all tables of `other` to this accumulator, and return it."""
        for name, table in other.tables.items():
            self.accumulate(name, table)
        return self
