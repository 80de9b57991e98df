"""The calibration methods by name, as pure functions from a dataset to a `Fit`."""

from dataclasses import replace
from typing import Literal, get_args

import torch

from ..data.block import Block
from ..data.block_builder import iterate_blocks
from ..data.rows import Rows
from ..distributed import DistributedContext
from ..errors import Message
from .adaptive.fit import fit_adaptive
from .affine.fit import fit_affine
from .affine.transform import validate_class_count
from .dataset import SIZE_ADVICE, Dataset, validate_logit_count
from .result import Fit
from .temperature.fit import StreamingFitter, fit_rows
from .temperature.interpolation import get_max_block_rows

Method = Literal["temperature", "adaptive", "bias", "vector", "matrix"]
# In order of increasing complexity.
METHODS: tuple[Method, ...] = get_args(Method)
# Upper bounds on the memory of an in-memory fit: the blocks, and the affine fit's working memory.
_BLOCK_BYTES_PER_ROW, _AFFINE_BYTES_PER_ROW, _AFFINE_BYTES_PER_LOGIT = 32, 40, 12

type Fitter = StreamingFitter | InMemoryFitter


def fit_dataset(dataset: Dataset, method: Method) -> Fit:
    """Fit `method` on `dataset`. Warnings are returned in the `Fit`, not emitted."""
    if method == "temperature":
        return dataset.fit_temperature()
    fit = fit_adaptive(dataset) if method == "adaptive" else fit_affine(dataset, method)
    return fit._replace(result=replace(fit.result, method=method))


def fit_method(rows: Rows, method: Method, class_count: int) -> Fit:
    """Fit `method` on `rows` without copying them. See `InMemoryFitter` for `class_count`."""
    if method == "temperature":
        return fit_rows(rows)
    fitter = InMemoryFitter(method, class_count, rows.sigmoid, DistributedContext())
    fitter.add_rows(rows, copy=False)
    return fitter.compute_fit()


def create_fitter(
    method: Method, class_count: int, is_sigmoid: bool, distributed: DistributedContext
) -> Fitter:
    """Return a fitter that reads each batch of rows once."""
    if method == "temperature":
        return StreamingFitter(is_sigmoid, distributed)
    return InMemoryFitter(method, class_count, is_sigmoid, distributed)


class InMemoryFitter:
    """Stores all rows, up to `MAX_LOGIT_COUNT` logits, and then calls `fit_dataset`.

    Args:
        class_count: The class count that all rows must have, or 0 if it may vary.
    """

    def __init__(
        self, method: Method, class_count: int, is_sigmoid: bool, distributed: DistributedContext
    ) -> None:
        self._method, self._class_count, self._is_sigmoid = method, class_count, is_sigmoid
        self._distributed = distributed
        self._blocks: list[Block] = []
        self._logit_count = self._stored_bytes = self._working_bytes = 0

    @torch.inference_mode()
    def add_rows(self, rows: Rows, copy: bool = True) -> None:
        """Validate and store `rows`. Pass `copy=False` if they stay valid until the fit."""
        if self._class_count:
            validate_class_count(rows.logits.shape[-1], self._class_count)
        self._logit_count += rows.logits.numel()
        validate_logit_count(self._logit_count)
        row_count, working_bytes = rows.shape.numel(), 0
        stored_bytes = _BLOCK_BYTES_PER_ROW * row_count + copy * rows.nbytes
        if self._method != "adaptive":
            working_bytes = (
                _AFFINE_BYTES_PER_ROW * row_count + _AFFINE_BYTES_PER_LOGIT * rows.logits.numel()
            )
        self._stored_bytes += stored_bytes
        self._working_bytes += working_bytes
        self._validate_allocation(stored_bytes + working_bytes, rows.logits.device)
        max_row_count = None if self._distributed.is_single_process else get_max_block_rows(rows)
        self._blocks += iterate_blocks(rows.copy() if copy else rows, max_row_count)

    def compute_fit(self) -> Fit:
        """Fit on the rows of all ranks."""
        device = self._blocks[0].max_logit.device if self._blocks else self._distributed.device
        device = device or torch.device("cpu")
        with self._distributed.propagate_errors():
            self._validate_allocation(self._working_bytes, device)
        dataset = Dataset(
            self._blocks, self._class_count, self._is_sigmoid, device, self._distributed
        )
        return fit_dataset(dataset, self._method)

    def _validate_allocation(self, byte_count: int, device: torch.device) -> None:
        """Raise now, with the total requirement, if `byte_count` more bytes are unavailable."""
        try:
            torch.empty(byte_count, dtype=torch.uint8, device=device)
        except RuntimeError:
            gigabytes = (self._stored_bytes + self._working_bytes) / 1e9
            cause = (
                f"the {self._method} fit on {self._logit_count:,} logits needs about "
                f"{gigabytes:,.1f} GB on {device}, more than is available"
            )
            raise MemoryError(Message(cause, SIZE_ADVICE)) from None
