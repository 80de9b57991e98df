"""Operations, host syncs and bytes of the CUDA paths, counted on the fake CUDA device."""

import pytest
import torch
from support.samples import generate_multiclass_data

from tempscale_torch import (
    AffineScaler,
    TemperatureScaler,
    TokenSampler,
    evaluate,
    fit_temperature,
    log_probs,
    sample,
    sample_with_log_probs,
    sampling_probs,
    token_log_probs,
)
from tempscale_torch.data import tiling
from tempscale_torch.fitting.temperature import fit
from tempscale_torch.metrics import OptimalTemperature
from tempscale_torch.sampling import dispatch
from tempscale_torch.sampling.settings import RAW_SETTINGS
from tempscale_torch.sampling.triton import launch

pytestmark = pytest.mark.operation_counts


def create_row_settings(row_count):
    values = torch.full((row_count,), 0.9, device="cuda")
    return {
        "temperature": values,
        "top_k": (50 * values).long(),
        "top_p": values,
        "min_p": values / 99,
    }


@pytest.mark.parametrize(
    ("settings", "max_byte_ratio"),
    [
        ({"temperature": 0}, 3),
        ({"temperature": 0.8}, 25),
        ({"top_k": 50, "top_p": 0.9}, 35),
        ({"top_k": 50, "top_p": 0.9, "temperature": [0, 0.8] * 4}, 35),
        ({"top_p": 0.9}, 55),
        ({"top_p": 0.9, "min_p": 0.01, "temperature": 2, "order": "temperature_last"}, 55),
    ],
)
def test_pytorch_sampler_moves_bounded_bytes(fake_cuda, settings, max_byte_ratio):
    logits = torch.randn(8, 151936, device="cuda").bfloat16()
    settings = {
        name: torch.tensor(value).cuda() if type(value) is list else value
        for name, value in settings.items()
    }
    with fake_cuda.capture(), fake_cuda.measure() as counts:
        sample(logits, **settings)
    assert 1 <= counts.moved / logits.nbytes <= max_byte_ratio


def test_inference_needs_no_sync_or_exp2(fake_cuda):
    logits, settings = torch.randn(4, 3000, device="cuda").bfloat16(), create_row_settings(4)
    host_settings = {name: values.cpu() for name, values in settings.items()}
    with torch.no_grad(), fake_cuda.measure() as counts:
        for options in (settings, host_settings, {"top_k": 9, "top_p": 0.9}, {}):
            tokens = sample(logits, **options, seed=[1, 2, 3, 4])
            sample(logits, **options, generator=torch.Generator(), backend="reference")
            token_log_probs(logits, tokens, **options, return_entropy=True)
            sample_with_log_probs(logits, **options, top_n=5, seed=[1, None, 3, 4], offset=2)
            sampling_probs(logits, **options)
        TokenSampler(top_p=0.9).generate_kwargs()["logits_processor"](None, logits)
        log_probs(logits, host_settings["top_p"][:, None])
        for cpu_scaler in (TemperatureScaler(), AffineScaler(num_classes=3000)):
            cpu_scaler(logits)
    assert not counts.syncs and not {"exp2", "exp2_"} & set(counts.ops)


@pytest.mark.filterwarnings("ignore:.*no target of class")
def test_fits_need_no_exp2(fake_cuda, monkeypatch):
    with fake_cuda.measure() as counts:
        logits, target = generate_multiclass_data(300, 2100)
        logits = logits.cuda()
        fit_temperature(logits, target)
        evaluate(logits, target, extra="classwise_ece")
        AffineScaler(num_classes=2100).fit_logits(logits, target)
        monkeypatch.setattr(fit, "_MAX_CACHED_BYTES", 0)
        TemperatureScaler().fit([(logits, target)])
    assert counts.ops["exp_"] and not {"exp2", "exp2_"} & set(counts.ops)


def test_cpu_scaler_can_be_captured(fake_cuda):
    logits, scaler = torch.ones(2, 3, device="cuda"), TemperatureScaler(temperature=2)
    with torch.no_grad(), fake_cuda.capture():
        scaled = scaler(logits)
    assert scaled.tolist() == [[0.5] * 3] * 2


@pytest.mark.usefixtures("fake_cuda_kernels")
def test_seeded_kernel_calls_are_exactly_two_launches(fake_cuda):
    logits, settings = torch.randn(2, 3, 500, device="cuda")[:, -1], create_row_settings(2)
    seed = torch.arange(2, device="cuda", dtype=torch.int32)
    with fake_cuda.capture(), fake_cuda.measure() as counts:
        tokens = sample(logits, **settings, seed=seed)
        sample(logits, temperature=settings["temperature"][0], top_p=0.9, seed=seed, offset=seed)
        sample_with_log_probs(logits, **settings, top_n=5, log_prob_mode="raw", seed=seed)
        token_log_probs(logits, tokens, **settings, return_entropy=True)
    assert counts.ops == {"reduce_groups_kernel": 4, "sample_kernel": 3, "log_probs_kernel": 1}


def test_backward_of_one_token_per_row_is_one_launch(fake_cuda_kernels):
    logits, tokens = torch.randn(3, 500, device="cuda"), torch.arange(3, device="cuda")[:, None]
    *_, statistics = dispatch.compute_log_probs(logits, tokens, RAW_SETTINGS, -100, True)
    grad = torch.ones((), device="cuda").expand(3, 1)  # As the backward pass of `sum` gives it.
    with fake_cuda_kernels.capture(), fake_cuda_kernels.measure() as counts:
        launch.compute_log_probs_backward(
            logits, tokens, statistics, grad, grad[:, 0], -100, True, False
        )
    assert counts.ops == {"log_probs_backward_kernel": 1}


@pytest.mark.parametrize("name", ["seed", "offset"])
@pytest.mark.parametrize("host_value", [3, [1, 2]])
def test_host_seed_or_offset_raises_during_graph_capture(fake_cuda, name, host_value):
    logits = torch.zeros(2, 5, device="cuda")
    options = {"seed": torch.arange(2, device="cuda"), name: host_value}
    with fake_cuda.capture(), pytest.raises(ValueError, match=f"{name} must be a CUDA tensor"):
        sample(logits, **options)


class ConstantModel(torch.nn.Module):
    def __init__(self, logits):
        super().__init__()
        self.register_buffer("logits", logits)

    def forward(self, input_ids, attention_mask=None, position_ids=None):
        return self.logits


@pytest.mark.parametrize("backend", ["pytorch", "kernels"])
def test_streamed_batch_syncs_at_most_ten_times(fake_cuda, backend, request, monkeypatch):
    if backend == "kernels":
        request.getfixturevalue("fake_cuda_kernels")
    monkeypatch.setattr(fit, "_MAX_CACHED_BYTES", 0)
    for module in (
        "data.tiling",
        "fitting.temperature.interpolation",
    ):
        monkeypatch.setattr(f"tempscale_torch.{module}.get_tile_size", lambda _: 1 << 13)
    logits, target = generate_multiclass_data(4 * 6, 2100)
    logits, input_ids = logits.view(4, 6, -1).bfloat16(), target.roll(1).view(4, 6)
    logits[..., -1] = -torch.inf
    batch = {
        "input_ids": input_ids.cuda(),
        "attention_mask": (input_ids != input_ids[0, 0]).long().cuda(),
    }
    scaler = TemperatureScaler(ConstantModel(logits.cuda()), task="causal_lm")
    assert logits.numel() > 4 * tiling.get_tile_size(None)

    def measure_fit(batch_count):
        with fake_cuda.measure() as counts:
            scaler.fit([batch] * batch_count)
        return counts

    one_batch, two_batches = measure_fit(1), measure_fit(2)
    assert two_batches.syncs.total() - one_batch.syncs.total() <= 10, (
        two_batches.syncs - one_batch.syncs
    )
    assert (two_batches.atomics == 0 and two_batches.ops["row_moments_kernel"] > 0) is (
        backend == "kernels"
    )


def test_streaming_fit_uses_bounded_memory(fake_cuda):
    logits, target = (values.cuda() for values in generate_multiclass_data(1 << 16, 32))
    weight = torch.rand(1 << 16, device="cuda")
    with fake_cuda.measure() as counts:
        OptimalTemperature().update(logits, target, weight)
    assert logits.nbytes == 8 << 20 and 8 << 20 < counts.peak < 250 << 20
