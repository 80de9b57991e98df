"""The terms of unvalidated chunks, from PyTorch and from the kernel, and their cost on CUDA."""

import math
import random

import pytest
import torch
from support import oracles
from support.samples import approx_relative, generate_multiclass_data, generate_multilabel_data

from tempscale_torch import devices, evaluate
from tempscale_torch.data.block_builder import iterate_blocks
from tempscale_torch.data.row_chunk import iterate_chunks
from tempscale_torch.data.rows import build_rows
from tempscale_torch.evaluation.metric_terms import compute_block_terms, compute_chunk_terms
from tempscale_torch.evaluation.row_metrics import compute_row_metrics

# The interpreter computes with NumPy, which warns about the infinities of masked and invalid rows.
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def generate_edge_case_rows(seed, device, is_valid):
    """Return random rows with masks, ties, ignored NaN rows and, unless `is_valid`, one error."""
    rng = random.Random(seed)
    task = ["multiclass", "causal_lm", "multilabel", "binary"][seed % 4]
    dtype = rng.choice([torch.float32, torch.bfloat16, torch.float16])
    logits = (
        (4 * torch.randn(3, rng.choice([2, 19, 50, 2100][: 4 - seed % 4 // 2]), 7)).to(dtype).mT
    )
    sigmoid = task in ("binary", "multilabel")
    target = torch.randint(2, logits.shape if sigmoid else logits.shape[:-1])
    target = target.to(rng.choice([torch.long, torch.int8, torch.float32]))
    logits[0, 1, 0], logits[0, 2, 1] = -math.inf, torch.finfo(dtype).min
    logits[0, 3, :2], logits[0, 4] = 30, -math.inf
    logits[1, 1], target[1, 1:3] = math.nan, -100
    logits[1, 4] = logits[1, 4].softmax(0) * rng.choice([1, 0.3, 100])
    if sigmoid:
        logits[2, 1, 0] = math.inf
    if seed % 8 < 4:  # No target is masked, so the NLL is finite.
        target[0, 1:6], target[2, 1] = -100, -100
    weight = rng.choice([None, torch.rand(3, 7), torch.rand(3, 7) < 0.8])
    if not is_valid:
        weight = torch.ones(3, 7)
        tensor, value = rng.choice(
            [(logits, math.nan), (target, -1), (target, 2.5 if target.is_floating_point() else -2)]
            + [(weight, -1), (weight, math.inf), (weight, math.nan)]
            + [(logits, math.inf)] * (not sigmoid)
        )
        tensor[(2, 4, 1)[: tensor.ndim]] = value
    return build_rows(logits.to(device), target, task, -1, -100, weight)


def compute_unvalidated_terms(rows, beta):
    (chunk,) = iterate_chunks(rows)
    use_kernel = devices.should_use_triton(rows.logits)
    return compute_chunk_terms(chunk, rows.ignore_index, beta, 7, use_kernel)


@pytest.mark.parametrize("seed", range(16))
def test_chunk_terms_equal_the_terms_of_the_validated_block(seed, any_backend_device):
    rows = generate_edge_case_rows(seed, any_backend_device, is_valid=True)
    (block,) = iterate_blocks(rows)
    expected = compute_block_terms(block, compute_row_metrics(block, 0.7), 7)
    actual = compute_unvalidated_terms(rows, 0.7)
    assert actual.totals[:2].tolist() == [0, len(block)] and actual.totals[2] > 0
    assert actual.totals[3:].tolist() == approx_relative(expected.totals[3:].tolist())
    for actual_values, expected_values in zip(actual[1:], expected[1:], strict=True):
        expected_values = block.scatter_rows(expected_values).cpu()
        torch.testing.assert_close(actual_values.cpu(), expected_values, rtol=1e-5, atol=1e-7)


@pytest.mark.parametrize("seed", range(24))
def test_chunk_terms_count_the_rows_that_validation_rejects(seed, any_backend_device):
    rows = generate_edge_case_rows(seed, any_backend_device, is_valid=False)
    with pytest.raises(ValueError, match=r"in row \(2, 4"):
        list(iterate_blocks(rows))
    terms = compute_unvalidated_terms(rows, 1.0)
    assert terms.totals[0] >= 1 and terms.row_terms.isfinite().all()


@pytest.mark.parametrize("scale", [1, 100])
@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ([0.2, 0.3, 0.25], 1),
        ([0.3, 0.3, 0.4], -3),
        ([0.9, 0.1, 0.05], -3),
        ([0.95, 0.0, 0.0], 1e-6),
        ([0.9, 0.2, -0.1], 1e18),
        ([0.9, 0.9, 0.9], 1e18),
    ],
)
def test_chunk_terms_contain_the_logit_evidence(row, expected, scale, any_backend_device):
    expected = 1e18 if scale == 100 and sum(row) < 0.9 else expected
    logits = scale * torch.tensor([row] * 2, device=any_backend_device)
    terms = compute_unvalidated_terms(build_rows(logits, [0, -100], "multiclass", -1, -100), 1.0)
    assert terms.totals[2].item() == approx_relative(expected)


@pytest.mark.parametrize("task", ["multiclass", "multilabel"])
def test_evaluate_with_the_kernel_matches_the_oracle_and_the_cpu(task, kernel_device):
    sigmoid = task == "multilabel"
    logits, target = (generate_multilabel_data if sigmoid else generate_multiclass_data)(40, 5)
    expected = oracles.compute_report(logits, target, 1.3, sigmoid=sigmoid)
    # Copies of a row within an example have a design effect. Float64 logits never use the kernel.
    logits, target = (
        values[:, None].expand(-1, 8, *values.shape[1:]) for values in (logits, target)
    )
    reference = evaluate(logits.double(), target, temperature=1.3, task=task)
    report = evaluate(logits.to(kernel_device), target, temperature=1.3, task=task)
    assert {name: getattr(report, name) for name in expected} == approx_relative(expected)
    assert report.ece_floor == approx_relative(reference.ece_floor)
    assert report.per_class[1] == approx_relative(reference.per_class[1], 1e-4)


def test_evaluate_with_the_kernel_reports_the_first_invalid_row(kernel_device):
    logits, target = generate_multiclass_data(40, 5)
    logits[7, 1] = math.nan
    with pytest.raises(ValueError, match="got nan in row 7"):
        evaluate(logits.to(kernel_device), target)


@pytest.mark.operation_counts
@pytest.mark.parametrize("task", ["multiclass", "causal_lm", "multilabel"])
def test_evaluate_takes_at_most_25_operations_and_one_sync(task, fake_cuda_kernels):
    logits = torch.randn(8, 32, 3 if task == "multilabel" else 500, device="cuda")
    target = torch.randint(2, logits.shape[: 3 if task == "multilabel" else 2], device="cuda")
    with fake_cuda_kernels.measure() as counts:
        evaluate(logits, target, task=task)
    assert counts.ops["metric_terms_kernel"] == 1
    assert counts.ops.total() <= 25 and counts.syncs.total() == 1, counts.ops
    if task != "multilabel":  # No operation but the kernel reads the logits.
        assert counts.moved < logits.nbytes


@pytest.mark.operation_counts
@pytest.mark.parametrize("shape", [(256, 1000), (5000, 10), (1, 3)])
def test_evaluate_downloads_small_logits_once_and_compiles_no_kernel(shape, fake_cuda, monkeypatch):
    monkeypatch.delenv("TEMPSCALE_TRITON")
    logits, target = generate_multiclass_data(*shape)
    logits, weight = logits.bfloat16(), torch.rand(1, dtype=torch.float64)
    cuda_logits, cuda_target, cuda_weight = logits.cuda(), target.cuda(), weight.cuda()
    with fake_cuda.measure() as counts:
        report = evaluate(cuda_logits, cuda_target, sample_weight=cuda_weight)
    assert counts.ops.total() <= 3 and counts.syncs.total() == 1, counts.ops
    assert report == evaluate(logits, target, sample_weight=weight)


@pytest.mark.operation_counts
def test_evaluate_on_mid_sized_logits_uses_pytorch_with_two_syncs(fake_cuda, monkeypatch):
    monkeypatch.delenv("TEMPSCALE_TRITON")
    logits, target = generate_multiclass_data(300, 1000)
    cuda_logits, cuda_target = logits.cuda(), target.cuda()
    with fake_cuda.measure() as counts:
        report = evaluate(cuda_logits, cuda_target)
    assert counts.syncs.total() == 2 and not any("kernel" in name for name in counts.ops)
    assert report.nll == approx_relative(oracles.compute_losses(logits, target).mean())
