"""Fits across two Gloo processes on the loopback interface, and across one NCCL process."""

import os
from datetime import timedelta
from functools import partial
from importlib.util import find_spec

import pytest
import torch
import torch.distributed as dist
from support import oracles
from support.samples import approx_relative, generate_multiclass_data
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Shard, distribute_tensor
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, TensorDataset

from tempscale_torch import AdaptiveScaler, AffineScaler, TemperatureScaler, evaluate
from tempscale_torch.distributed import remove_repeated_examples
from tempscale_torch.metrics import CalibrationMetrics, OptimalTemperature

LOGITS, TARGET = generate_multiclass_data(500, 4)
WEIGHT = torch.arange(500.0) + 1
OPTIMUM = oracles.fit_temperature(LOGITS, TARGET)
TINY_LOGITS = torch.tensor([[2.0, 0], [1, 0], [0, 3], [0.5, 0], [0, 1]])
TINY_TARGET = torch.tensor([0, 0, 1, 1, 1])


def build_shard(rank, boundary, logits=LOGITS, target=TARGET, batch_size=100):
    """Return the batches of the rows before `boundary` on rank 0, and of the others on rank 1."""
    starts = range(boundary, len(target), batch_size) if rank else range(0, boundary, batch_size)
    return [(logits[start:][:batch_size], target[start:][:batch_size]) for start in starts]


def build_loader(example_count, sampler=None, **options):
    dataset = TensorDataset(LOGITS[:example_count], TARGET[:example_count])
    return DataLoader(dataset, sampler=sampler, **options)


def build_rank_loader(loader_kind, example_count, rank):
    """Return the loader of one of 8 ranks."""
    sampler = DistributedSampler(range(example_count), 8, rank)
    if loader_kind == "accelerate":
        prepare = pytest.importorskip("accelerate.data_loader").prepare_data_loader
        return prepare(
            build_loader(example_count, batch_size=4), num_processes=8, process_index=rank
        )
    if loader_kind == "batch sampler":
        return build_loader(example_count, batch_sampler=BatchSampler(sampler, 4, False))
    if loader_kind == "batched indices":
        return build_loader(example_count, BatchSampler(sampler, 4, False), batch_size=None)
    return build_loader(example_count, sampler, batch_size=5)


@pytest.mark.parametrize("example_count", [96, 100, 9])
@pytest.mark.parametrize(
    "loader_kind", ["sampler", "batch sampler", "batched indices", "accelerate"]
)
def test_every_example_counts_once_across_ranks(loader_kind, example_count):
    loaders = [build_rank_loader(loader_kind, example_count, rank) for rank in range(8)]
    padded_count = sum(len(target) for loader in loaders for _, target in loader)
    batches = [batch for loader in loaders for batch in remove_repeated_examples(loader)]
    actual = torch.cat([logits[:, 0] for logits, _ in batches])
    assert torch.equal(actual.sort().values, LOGITS[:example_count, 0].sort().values)
    assert sum(len(target) for loader in loaders for _, target in loader) == padded_count


def test_evaluate_excludes_the_repeated_example_of_a_shard():
    loaders = (build_rank_loader("sampler", 100, rank) for rank in range(8))
    row_counts = [TemperatureScaler().evaluate(loader)[0].n_samples for loader in loaders]
    assert row_counts == [13] * 4 + [12] * 4


def fit_on_all_ranks(scaler, batches, **options):
    return scaler.fit(batches, process_group=dist.group.WORLD, **options)


def check_unsupported_setups_are_rejected(ddp_model):
    batches, sampler = [(LOGITS, TARGET)], DistributedSampler(range(500))
    loader = DataLoader(TensorDataset(LOGITS, TARGET), 50, sampler=sampler)
    for model, data in [(ddp_model, batches), (nn.Sequential(ddp_model), batches), (None, loader)]:
        with pytest.raises(ValueError, match="process_group=torch.distributed.group.WORLD"):
            TemperatureScaler(model).fit(data)

    mesh = init_device_mesh("cpu", (2,))
    for is_nested in (False, True):
        scaler = TemperatureScaler(nn.Linear(4, 4))
        root = fully_shard(nn.Sequential(scaler) if is_nested else scaler, mesh=mesh)
        for _ in range(2):  # A forward pass leaves the parameters unsharded.
            for fit_scaler in (
                partial(fit_on_all_ranks, scaler, batches),
                partial(scaler.fit_logits, LOGITS, TARGET),
            ):
                with pytest.raises(ValueError, match="Shard only the model"):
                    fit_scaler()
            root(LOGITS)
    sharded_logits = distribute_tensor(LOGITS, mesh, [Shard(0)])
    with pytest.raises(ValueError, match="DTensor.*to_local.*full_tensor"):
        fit_on_all_ranks(TemperatureScaler(), [(sharded_logits, TARGET)])


def check_errors_propagate(rank, scaler, further_batches=()):
    with pytest.raises(ValueError, match="NaN" if rank else "rank 1 failed.*NaN"):
        fit_on_all_ranks(
            scaler, [(LOGITS * torch.nan if rank else LOGITS, TARGET), *further_batches]
        )
    assert scaler.temperature == 1


def fit_sharded_model(rank):
    layer, mesh = nn.Linear(4, 4, bias=False), init_device_mesh("cpu", (2,))
    nn.init.eye_(layer.weight)
    scaler = TemperatureScaler(fully_shard(nn.Sequential(fully_shard(layer, mesh=mesh)), mesh=mesh))
    batches = build_shard(rank, 400)  # Four batches on rank 0, and one on rank 1.
    with pytest.raises(ValueError, match="process_group"):
        scaler.fit(batches)
    with pytest.raises(ValueError, match="at least one batch on every rank"):
        fit_on_all_ranks(scaler, [] if rank else batches)
    check_errors_propagate(rank, scaler, batches)
    return fit_on_all_ranks(scaler, batches).state_dict()["log_temperature"].exp().item()


def check_dispatched_examples_count_once():
    from accelerate import PartialState
    from accelerate.data_loader import DataLoaderDispatcher

    assert PartialState(cpu=True).num_processes == 2
    for example_count in (401, 405, 500):  # The last batch has 1, 5 and 20 examples.
        loader = DataLoaderDispatcher(build_loader(example_count).dataset, batch_size=20)
        scaler = fit_on_all_ranks(TemperatureScaler(), loader)
        expected = oracles.fit_temperature(LOGITS[:example_count], TARGET[:example_count])
        assert scaler.result.n_samples == example_count
        assert scaler.temperature == approx_relative(expected)
    with pytest.raises(ValueError, match="process_group"):
        TemperatureScaler().fit(loader)


def run_worker(rank, output_directory):
    os.environ.update(GLOO_SOCKET_IFNAME="lo", WORLD_SIZE="2", RANK=str(rank), LOCAL_RANK=str(rank))
    os.environ["LOCAL_WORLD_SIZE"] = "2"
    torch.set_num_threads(1)
    store_url = f"file://{output_directory}/store"
    dist.init_process_group("gloo", store_url, timedelta(seconds=60), 2, rank)

    def fit_temperature(batches, **options):
        return fit_on_all_ranks(TemperatureScaler(), batches, **options).result

    ddp_model = nn.parallel.DistributedDataParallel(nn.BatchNorm1d(4, eps=1e-12))
    check_unsupported_setups_are_rejected(ddp_model)
    if find_spec("accelerate"):
        check_dispatched_examples_count_once()
    check_errors_propagate(rank, TemperatureScaler())
    check_errors_propagate(rank, AffineScaler(num_classes=4))

    batches = build_shard(rank, 500)  # Rank 1 has none.
    ddp_scaler = TemperatureScaler(torch.compile(ddp_model, backend="eager"))
    report, _ = ddp_scaler.evaluate(batches, extra="adaptive_ece", process_group=dist.group.WORLD)
    weighted_batch = LOGITS[rank::2], TARGET[rank::2], WEIGHT[rank::2]
    image_batch = LOGITS.view(20, 25, 4)[rank::2], TARGET.view(20, 25)[rank::2]
    calibration_metric, temperature_metric = CalibrationMetrics(), OptimalTemperature()
    for batch in build_shard(rank, 300):
        calibration_metric(*batch)
        temperature_metric(*batch)
    loader = build_loader(499, DistributedSampler(range(499)), batch_size=83)
    sampler_scaler = fit_on_all_ranks(TemperatureScaler(), loader)
    sampler_report, _ = sampler_scaler.evaluate(loader, process_group=dist.group.WORLD)
    assert sampler_scaler.result.n_samples == sampler_report.n_samples == 499
    results = {
        "distributed sampler": sampler_scaler.temperature,
        "tiny shards": fit_temperature(
            build_shard(rank, 3, TINY_LOGITS, TINY_TARGET, 1)
        ).temperature,
        "uneven shards": fit_temperature(build_shard(rank, 300)).temperature,
        "empty shard": fit_temperature(batches).temperature,
        "ddp": fit_on_all_ranks(ddp_scaler, batches).temperature,
        "fsdp": fit_sharded_model(rank),
        "weighted": fit_temperature([weighted_batch], step=lambda _, batch: batch).temperature,
        "interval": fit_temperature([image_batch]).interval,
        "report": report.get_metrics(),
        "adaptive": fit_on_all_ranks(AdaptiveScaler(), batches)(LOGITS).detach(),
        "affine": fit_on_all_ranks(AffineScaler(num_classes=4), batches).state_dict(),
        "metric ece": calibration_metric.compute()["ece"].item(),
        "metric temperature": temperature_metric.compute().item(),
        "metric row count": temperature_metric.result().n_samples,
    }
    torch.save(results, f"{output_directory}/{rank}.pt")
    dist.destroy_process_group()


@pytest.mark.slow
def test_two_ranks_match_a_single_process(tmp_path):
    torch.multiprocessing.spawn(run_worker, (tmp_path,), 2)
    results, other_results = (torch.load(tmp_path / f"{rank}.pt") for rank in range(2))
    torch.testing.assert_close(results, other_results, rtol=0, atol=0)
    for name in ("uneven shards", "empty shard", "ddp", "fsdp", "metric temperature"):
        assert results[name] == approx_relative(OPTIMUM), name
    assert results["tiny shards"] == approx_relative(
        oracles.fit_temperature(TINY_LOGITS, TINY_TARGET)
    )
    expected_temperature = oracles.fit_temperature(LOGITS[:499], TARGET[:499])
    assert results["distributed sampler"] == approx_relative(expected_temperature)
    assert results["weighted"] == approx_relative(oracles.fit_temperature(LOGITS, TARGET, WEIGHT))
    expected_interval = oracles.compute_example_interval(LOGITS.view(20, 25, 4), TARGET, OPTIMUM)
    assert results["interval"] == approx_relative(expected_interval, 1e-3)
    report = evaluate(LOGITS, TARGET, extra="adaptive_ece")
    assert results["report"] == approx_relative(report.get_metrics())
    assert (results["metric ece"], results["metric row count"]) == approx_relative(
        (report.ece, 500)
    )
    expected_logits = AdaptiveScaler().fit_logits(LOGITS, TARGET)(LOGITS)
    torch.testing.assert_close(results["adaptive"], expected_logits, rtol=1e-3, atol=1e-3)
    expected_state = AffineScaler(num_classes=4).fit_logits(LOGITS, TARGET).state_dict()
    torch.testing.assert_close(results["affine"], expected_state, rtol=0, atol=1e-4)


@pytest.mark.gpu
@pytest.mark.real_gpu
def test_single_nccl_rank_fits_the_optimum(tmp_path, monkeypatch):
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "lo")
    dist.init_process_group("nccl", f"file://{tmp_path}/store", timedelta(seconds=60), 1, 0)
    try:
        model, batches = nn.BatchNorm1d(4, eps=1e-12).cuda(), [(LOGITS, TARGET)]
        for scaler in (TemperatureScaler(model), AffineScaler(model, num_classes=4)):
            assert fit_on_all_ranks(scaler, batches).temperature == approx_relative(OPTIMUM)
            _, report = scaler.evaluate(batches, process_group=dist.group.WORLD)
            assert report.nll == approx_relative(scaler.result.nll_after)
        metric = OptimalTemperature().cuda()
        metric.update(LOGITS.cuda(), TARGET)
        assert metric.compute().item() == approx_relative(OPTIMUM)
    finally:
        dist.destroy_process_group()
