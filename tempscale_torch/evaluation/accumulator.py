"""Accumulating the sums over rows from which a `CalibrationReport` is computed."""

import math
from collections.abc import Iterable
from functools import reduce

import numpy as np
import torch
from torch import Tensor

from .. import devices
from ..data.accumulator import Accumulator
from ..data.block import Block
from ..data.block_builder import iterate_blocks
from ..data.design_effect import (
    DesignEffectAccumulator,
    compute_design_effect,
    has_multiple_rows_per_example,
)
from ..data.moments import should_use_kernel
from ..data.row_chunk import RowChunk, iterate_chunks
from ..data.rows import SIGMOID_TASKS, Rows, Task
from ..data.validation import validate_dataset
from ..errors import Message, Parameter
from ..numerics import Float64Array
from ..scaling import validate_temperature
from ..statistics import (
    compute_expected_bin_error,
    compute_wilson_interval,
    find_miscalibrated_classes,
)
from .ece_variants import ExtraMetric, get_ece_variants, sum_by_index
from .metric_terms import MetricTerms, compute_block_terms, compute_chunk_terms
from .report import Bin, CalibrationReport, ClassReport
from .row_metrics import RowMetrics, compute_beta, compute_row_metrics

MAX_BIN_COUNT = 100_000


def validate_bin_count(n_bins: int) -> None:
    if not isinstance(n_bins, int | np.integer) or not 1 <= n_bins <= MAX_BIN_COUNT:
        details = f" must be an integer from 1 to {MAX_BIN_COUNT:,}, got {n_bins!r}"
        raise ValueError(Message(Parameter("n_bins"), details))


class MetricAccumulator(Accumulator):
    """The sums of a report.

    The table "sums" has a fixed size and determines the scalar metrics. It contains the row count,
    the logit evidence, the weighted sums of `nll`, `brier` and `correct`, and then, per bin, the
    sums of the weight, the weighted confidence, the weighted outcome and the squared weight.
    """

    def __init__(
        self,
        task: Task,
        n_bins: int = 15,
        extra: ExtraMetric | Iterable[ExtraMetric] = (),
        temperature: float | Tensor = 1.0,
    ) -> None:
        super().__init__()
        validate_bin_count(n_bins)
        validate_temperature(temperature)
        self._temperature = float(
            temperature.item() if isinstance(temperature, Tensor) else temperature
        )
        self._beta = compute_beta(self._temperature)
        self._sigmoid, self._n_bins = task in SIGMOID_TASKS, int(n_bins)
        self._variants, self._design_effect = get_ece_variants(extra), DesignEffectAccumulator()
        self.accumulate("sums", np.zeros(5 + 4 * n_bins))

    @torch.inference_mode()
    def add_rows(self, rows: Rows) -> None:
        """Validate `rows`, and add them at the accumulator's temperature."""
        if self._variants or not should_use_kernel(rows.logits) or rows.has_soft_labels:
            for block in iterate_blocks(rows):
                self.add_block(block, self._temperature)
            return
        for chunk in iterate_chunks(rows):
            terms = compute_chunk_terms(
                chunk, rows.ignore_index, self._beta, self._n_bins, use_kernel=True
            )
            self._add_terms(chunk, terms)
        if self.tables.pop("invalid_row_count", 0):
            list(iterate_blocks(rows))  # Raises the error for the first invalid row.

    def compute_device_sums(self, rows: Rows) -> Tensor:
        """Return the number of invalid rows and then their table "sums", with no host sync.

        `rows` must not be empty, and are not accumulated. The kernel is used at any size, since
        the batches of a metric amortize its compilation.
        """
        use_kernel, chunk_sums = devices.should_use_triton(rows.logits), []
        for chunk in iterate_chunks(rows):
            terms = compute_chunk_terms(
                chunk, rows.ignore_index, self._beta, self._n_bins, use_kernel
            )
            bin_sums = sum_by_index(terms.bin_index, terms.row_terms[:4], self._n_bins)
            chunk_sums.append(torch.cat([terms.totals, *bin_sums]))
        return reduce(torch.add, chunk_sums)

    def add_block(self, block: Block, temperature: float) -> RowMetrics:
        """Add `block` at `temperature`, and return the metrics of its rows."""
        beta = compute_beta(temperature)
        metrics = compute_row_metrics(block, beta)
        self._add_terms(block, compute_block_terms(block, metrics, self._n_bins))
        for name, variant in self._variants.items():
            self.accumulate(name, variant.compute_table(block, metrics, beta, self._n_bins))
        return metrics

    def _add_terms(self, chunk: RowChunk, terms: MetricTerms) -> None:
        totals, row_terms, bin_index, class_index = terms
        bin_sums = sum_by_index(bin_index, row_terms, self._n_bins)
        class_count = chunk.label_count or chunk.class_count
        tables = {
            "invalid_row_count": totals[:1],
            "sums": torch.cat([totals[1:], *bin_sums[:4]]),
            "variances": bin_sums[4],
            "classes": sum_by_index(class_index, row_terms[:4], class_count),
        }
        if has_multiple_rows_per_example(chunk):
            residuals = torch.stack([row_terms[1] - row_terms[2], row_terms[0]])
            tables |= self._design_effect.compute_tables(chunk, residuals)
        self.accumulate_tensors(tables)
        self.accumulate("examples", np.array([chunk.total_row_count / chunk.rows_per_example]))

    def validate_dataset(self) -> None:
        """Raise ValueError if the accumulated rows are not a valid dataset."""
        row_count, logit_evidence = self.tables["sums"][:2]
        validate_dataset(row_count, logit_evidence, self._sigmoid)

    def compute_metrics(self) -> dict[str, float]:
        """Return the scalar metrics, which are NaN if there are no rows."""
        weight, confidence, outcome, _ = self.tables["sums"][5:].reshape(4, -1)
        total_weight, is_nonempty = float(weight.sum()) or math.nan, weight > 0
        nll, brier, accuracy = (self.tables["sums"][2:5] / total_weight).tolist()
        errors = abs(confidence - outcome)
        return {
            "nll": nll,
            "perplexity": math.inf if nll > 709 else math.exp(nll),
            "brier": brier,
            "ece": float(errors.sum()) / total_weight,
            "mce": float(max(errors[is_nonempty] / weight[is_nonempty], default=math.nan)),
            "accuracy": accuracy,
        }

    def compute_report(self) -> CalibrationReport:
        """Validate the dataset, and return its report."""
        self.validate_dataset()
        design_effect = compute_design_effect(self)
        bin_sums = np.vstack([self.tables["sums"][5:].reshape(4, -1), self.tables["variances"]])
        bin_sums[3:] *= (
            design_effect  # Correlated rows increase the variance, as unequal weights do.
        )
        expected_error = sum(
            compute_expected_bin_error(*sums) for sums in bin_sums[[0, 1, 3, 4]].T.tolist()
        )

        classes = np.flatnonzero(self.tables["classes"][0])
        weight, confidence, outcome, squared_weight = self.tables["classes"][:, classes]
        confidence, accuracy = confidence / weight, outcome / weight
        # The rows of one example are correlated, so an example counts as at most one row.
        effective_row_counts = np.minimum(
            weight * (weight / squared_weight) / design_effect, self.tables["examples"]
        )
        miscalibrated = find_miscalibrated_classes(effective_row_counts, confidence, accuracy)
        class_rows = np.stack([weight, confidence, accuracy, confidence - accuracy], 1).tolist()
        return CalibrationReport(
            **self.compute_metrics(),
            n_samples=int(self.tables["sums"][0]),
            positive_class=self._sigmoid,
            ece_floor=expected_error / float(bin_sums[0].sum()),
            miscalibrated=tuple(classes[miscalibrated].tolist()),
            bins=build_bins(bin_sums[:4]),
            per_class=dict(zip(classes.tolist(), map(ClassReport._make, class_rows), strict=True)),
            **{
                name: variant.compute_error(self.tables[name], self._n_bins)
                for name, variant in self._variants.items()
            },
        )


def build_bins(bin_sums: Float64Array) -> tuple[Bin, ...]:
    """Return the bins of a report from the `(4, n_bins)` end of the table "sums"."""
    bins, n_bins = [], bin_sums.shape[1]
    for index, (weight, confidence, outcome, squared_weight) in enumerate(bin_sums.T.tolist()):
        lower, upper = index / n_bins, (index + 1) / n_bins
        if weight:
            accuracy = min(outcome / weight, 1.0)
            interval = compute_wilson_interval(accuracy, weight * (weight / squared_weight))
            bins.append(Bin(lower, upper, weight, confidence / weight, accuracy, interval))
        else:
            bins.append(Bin(lower, upper, 0.0, None, None, None))
    return tuple(bins)
