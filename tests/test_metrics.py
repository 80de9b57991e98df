import math
import pickle

import pytest
import torch
from support import oracles
from support.samples import approx_relative, generate_multiclass_data
from torch.utils.data import DataLoader, TensorDataset
from torchmetrics import MetricCollection

from tempscale_torch import CalibrationWarning, evaluate
from tempscale_torch.metrics import CalibrationMetrics, OptimalTemperature

LOGITS, TARGET = generate_multiclass_data(600, 6)
IGNORED_TARGET = torch.full_like(TARGET, -100)
TEMPERATURE = oracles.fit_temperature(LOGITS, TARGET)
EXPECTED = evaluate(LOGITS, TARGET).get_metrics() | {
    "temperature": TEMPERATURE,
    "scaled_nll": oracles.compute_losses(LOGITS, TARGET, TEMPERATURE).mean(),
}
EXPECTED_SCALARS = {CalibrationMetrics: EXPECTED["nll"], OptimalTemperature: TEMPERATURE}

parametrize_metric_class = pytest.mark.parametrize("metric_class", EXPECTED_SCALARS)


def build_collection():
    return MetricCollection(
        {
            "report": CalibrationMetrics(),
            "temperature": OptimalTemperature(),
            "scaled_nll": OptimalTemperature(output="nll"),
        }
    )


def convert_to_floats(values):
    return {name: value.item() for name, value in values.items()}


def get_scalar(value):
    """Return the NLL of `CalibrationMetrics`, or the value of `OptimalTemperature`."""
    return (value["nll"] if isinstance(value, dict) else value).item()


@pytest.mark.parametrize("methods", [["update"], ["forward"], ["update", "update", "forward"]])
def test_collection_matches_the_oracle_after_each_reset(methods, device):
    metrics = build_collection().to(device)
    torch.nn.Sequential(metrics).to(torch.bfloat16)
    for _ in range(2):
        batches = zip(LOGITS.to(device).split(64), TARGET.split(64), strict=True)
        for index, batch in enumerate(batches):
            getattr(metrics, methods[index % len(methods)])(*batch)
            if index == 4:
                metrics.compute()
        assert convert_to_floats(metrics.compute()) == approx_relative(EXPECTED)
        assert metrics["temperature"].result().n_samples == 600
        metrics.reset()


def test_forward_returns_the_batch_value_and_survives_an_invalid_batch():
    metrics = build_collection()
    metrics(LOGITS[:300], TARGET[:300])
    with pytest.raises(ValueError, match="NaN"):
        metrics(LOGITS * math.nan, TARGET)
    assert all(value.isnan() for value in metrics(LOGITS, IGNORED_TARGET).values())
    batch = LOGITS[300:], TARGET[300:]
    assert metrics(*batch)["temperature"].item() == approx_relative(oracles.fit_temperature(*batch))
    assert convert_to_floats(metrics.compute()) == approx_relative(EXPECTED)


@parametrize_metric_class
@pytest.mark.parametrize("dist_sync_on_step", [False, True])
def test_forward_sums_the_ranks_only_with_dist_sync_on_step(metric_class, dist_sync_on_step):
    local_batch, remote_metric = (LOGITS[:200], TARGET[:200]), metric_class()
    remote_metric(LOGITS[200:], TARGET[200:])
    remote_states = [
        state for state in remote_metric.metric_state.values() if torch.is_tensor(state)
    ]
    remote_iterator = iter(2 * remote_states)
    metric = metric_class(
        dist_sync_on_step=dist_sync_on_step,
        dist_sync_fn=lambda state, group: [state, next(remote_iterator)],
        distributed_available_fn=lambda: True,
    )
    local_value = get_scalar(metric_class()(*local_batch))
    expected = EXPECTED_SCALARS[metric_class] if dist_sync_on_step else local_value
    assert local_value != approx_relative(EXPECTED_SCALARS[metric_class], 1e-3)
    assert get_scalar(metric(*local_batch)) == approx_relative(expected)
    assert get_scalar(metric.compute()) == approx_relative(EXPECTED_SCALARS[metric_class])


@parametrize_metric_class
def test_pending_batches_are_validated_copied_and_counted(metric_class):
    metric, output_buffer = metric_class(), torch.empty(60, 6)
    metric.update(-LOGITS, TARGET)
    metric.reset()
    for logits, target in zip(LOGITS.split(60), TARGET.split(60), strict=True):
        metric.update(output_buffer.copy_(logits), target)
        for invalid_batch in [
            (logits * math.nan, target),
            (logits + math.inf, target),
            (logits, target + 6),
            (logits, target - 1),
            (logits, target, -target - 1),
        ]:
            with pytest.raises(ValueError):
                metric.update(*invalid_batch)
    assert len(metric.pending_logits) == 10

    cloned, unpickled = metric.clone(), pickle.loads(pickle.dumps(metric))
    merged, loaded = metric_class(), metric_class()
    merged.update(LOGITS, TARGET, torch.ones(600))
    merged.merge_state(metric)
    loaded.update(-LOGITS, TARGET)
    metric.persistent(True)
    assert all(map(torch.is_tensor, metric.state_dict().values()))
    loaded.load_state_dict(metric.state_dict())
    for copy in (metric, cloned, unpickled, merged, loaded):
        assert get_scalar(copy.compute()) == approx_relative(EXPECTED_SCALARS[metric_class])


@parametrize_metric_class
def test_pending_batches_are_bounded(metric_class):
    metric, batch = metric_class(), generate_multiclass_data(64, 1000)
    for _ in range(20):
        metric.update(*batch)
        assert len(metric.pending_logits) < 10


@pytest.mark.parametrize(
    "settings",
    [{"temperature": 1 + 1e-6}, {"ignore_index": 0}, {"class_dim": 1}, {"n_bins": 5}],
    ids=str,
)
def test_collection_does_not_merge_metrics_with_different_settings(settings):
    metrics = MetricCollection(
        {
            "default": CalibrationMetrics(),
            "duplicate": CalibrationMetrics(),
            "modified": CalibrationMetrics(**settings),
        }
    )
    metrics.update(LOGITS[:0], TARGET[:0])
    metrics.update(LOGITS, TARGET)
    assert list(metrics.compute_groups.values()) == [["default", "duplicate"], ["modified"]]
    expected = evaluate(LOGITS, TARGET, **settings).nll
    assert metrics["modified"].compute()["nll"].item() == approx_relative(expected)


def test_untrained_model_warns_and_gives_an_infinite_temperature():
    metrics = build_collection()
    metrics(-LOGITS, TARGET)
    with pytest.warns(CalibrationWarning, match="chance"):
        values = convert_to_floats(metrics.compute())
    assert values["temperature"] == math.inf
    assert values["scaled_nll"] == approx_relative(math.log(6))


@parametrize_metric_class
def test_compute_rejects_probabilities(metric_class):
    metric = metric_class()
    metric.update(LOGITS.softmax(1), TARGET)
    with pytest.raises(ValueError, match="probabilities"):
        metric.compute()


@pytest.mark.parametrize("task", ["multiclass", "multilabel"])
def test_plot_draws_the_bins_of_evaluate(task):
    pyplot = pytest.importorskip("matplotlib.pyplot")
    target = TARGET if task == "multiclass" else torch.eye(6)[TARGET]
    metric = CalibrationMetrics(task=task, temperature=2, n_bins=5)
    for batch in zip(LOGITS.split(100), target.split(100), strict=True):
        metric.update(*batch)
    figure, axes = metric.plot()
    bins = evaluate(LOGITS, target, task=task, temperature=2, n_bins=5).bins
    expected = [report_bin.accuracy for report_bin in bins if report_bin.count]
    assert list(axes.lines[-1].get_ydata()) == approx_relative(expected)
    assert metric.plot(ax=axes) == (figure, axes)
    pyplot.close(figure)


@parametrize_metric_class
def test_plot_draws_given_values(metric_class):
    pyplot = pytest.importorskip("matplotlib.pyplot")
    metric = metric_class()
    values = [metric(LOGITS, TARGET), metric(LOGITS, TARGET)]
    for val, point_count in ((values[0], 1), (values, 2)):
        figure, axes = metric.plot(val)
        expected = [EXPECTED_SCALARS[metric_class]] * point_count
        assert list(axes.lines[0].get_ydata()) == approx_relative(expected)
        pyplot.close(figure)


@pytest.mark.gpu
@pytest.mark.parametrize("triton_setting", ["0", "1"])
@pytest.mark.parametrize("use_soft_labels", [False, True])
def test_invalid_cuda_batch_is_excluded_and_raises_in_compute(
    triton_setting, use_soft_labels, monkeypatch
):
    monkeypatch.setenv("TEMPSCALE_TRITON", triton_setting)
    logits, target = LOGITS.cuda(), (torch.eye(6)[TARGET] if use_soft_labels else TARGET).cuda()
    metric, invalid_logits = CalibrationMetrics().to("cuda"), logits.clone()
    invalid_logits[7:9, 1] = math.nan
    with pytest.raises(ValueError, match="got nan in row 7"):
        metric(invalid_logits, target)
    metric.update(logits, target)
    assert get_scalar(metric.compute()) == approx_relative(EXPECTED["nll"])

    expected_bin_sums = metric.bin_sums.tolist()
    metric.update(invalid_logits, target)
    metric.update(logits, target + 6)
    assert metric.bin_sums.tolist() == expected_bin_sums and metric.row_count.item() == 600
    with pytest.raises(ValueError, match="invalid values in 2 of its batches"):
        metric.compute()
    metric.reset()
    metric.update(logits.softmax(1), target)
    with pytest.raises(ValueError, match="probabilities"):
        metric.compute()


@pytest.mark.operation_counts
@pytest.mark.parametrize("use_kernel", [False, True])
@pytest.mark.parametrize("task", ["multiclass", "causal_lm", "multilabel"])
def test_cuda_update_has_no_sync_and_at_most_15_operations_with_the_kernel(
    task, use_kernel, fake_cuda, monkeypatch
):
    if use_kernel:
        monkeypatch.delenv("TEMPSCALE_TRITON")
    logits = torch.randn(4, 8, 130, device="cuda")
    target = torch.randint(2, logits.shape[: 3 if task == "multilabel" else 2], device="cuda")
    metric, weight = CalibrationMetrics(task=task).to("cuda"), torch.rand(4, device="cuda")
    with fake_cuda.measure() as counts:
        metric.update(logits, target, weight)
    assert not counts.syncs and counts.ops["metric_terms_kernel"] == use_kernel
    assert counts.ops.total() <= 15 or not use_kernel, counts.ops
    expected = evaluate(logits.cpu(), target.cpu(), task=task, sample_weight=weight.cpu())
    assert convert_to_floats(metric.compute()) == approx_relative(expected.get_metrics())


def test_lightning_logs_the_epoch_values():
    lightning = pytest.importorskip("lightning")

    class ValidationModule(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.report, self.temperature = CalibrationMetrics(), OptimalTemperature()

        def validation_step(self, batch):
            self.report.update(*batch)
            self.temperature(*batch)
            self.log("temperature", self.temperature)

        def on_validation_epoch_end(self):
            self.log_dict(self.report.compute())

    trainer = lightning.Trainer(accelerator="cpu", logger=False, enable_progress_bar=False)
    loader = DataLoader(TensorDataset(LOGITS, TARGET), 100)
    (logged,) = trainer.validate(ValidationModule(), loader, verbose=False)
    expected = {name: value for name, value in EXPECTED.items() if name != "scaled_nll"}
    assert logged == approx_relative(expected)
