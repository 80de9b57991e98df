"""The semantics of sampling, on every backend."""

import math
from functools import partial

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import chisquare
from support import oracles

from tempscale_torch import sample, sample_with_log_probs, sampling_probs
from tempscale_torch.sampling import functional, reference
from tempscale_torch.sampling.cpu import dispatch as cpu
from tempscale_torch.sampling.cpu import sorting
from tempscale_torch.sampling.rng import RandomSource

TEMPERATURE_LAST = {"order": "temperature_last"}
INF = math.inf


class Backend:
    def __init__(self, name, device):
        self.name, self.device = name, device
        self.is_interpreted = (name, device) == ("triton", "cpu")

    def __call__(self, logits, **settings):
        return sample(logits.to(self.device), backend=self.name, **settings).cpu()

    def sample_with_log_probs(self, logits, **options):
        output = sample_with_log_probs(logits.to(self.device), backend=self.name, **options)
        return output._make(values.cpu() for values in output)

    def limit_draw_count(self, requested_count):
        """The interpreter takes about 40 ms per row."""
        return requested_count // 10 if self.is_interpreted else requested_count

    def find_drawn_tokens(self, row, draw_count=300, **settings):
        if self.is_interpreted:
            draw_count = 3 if len(row) > 1000 else 32
        return set(self(row.expand(draw_count, -1), **settings).tolist())


@pytest.fixture(
    params=[
        "reference",
        "cpu",
        "cpu long",
        "cuda",
        pytest.param("triton", marks=pytest.mark.slow),
        *(pytest.param(f"{name} cuda", marks=pytest.mark.gpu) for name in ("reference", "cuda")),
        pytest.param("triton cuda", marks=[pytest.mark.gpu, pytest.mark.real_gpu]),
    ]
)
def backend(request, monkeypatch):
    name, _, variant = request.param.partition(" ")
    if variant == "long":  # Short rows use the algorithms for long rows.
        monkeypatch.setattr(cpu, "_MAX_SORTED_SAMPLE_SIZE", 0)
    if name == "triton":
        pytest.importorskip("triton")
        if not variant and torch.cuda.is_available():
            pytest.skip("the kernels are compiled here, not interpreted")
    return Backend(name, "cuda" if variant == "cuda" else "cpu")


def create_log_probs(*probs):
    return torch.tensor(probs).log()


def create_logits(*values, dtype=torch.float32):
    return torch.tensor(values, dtype=dtype)


@pytest.mark.parametrize(
    ("row", "settings", "expected_tokens"),
    [
        (create_logits(3, 2, 1), {"temperature": 0.5, "top_p": 0.8}, {0}),
        (create_logits(3, 2, 1), {"temperature": 0.5, "top_p": 0.8, **TEMPERATURE_LAST}, {0, 1}),
        (create_log_probs(0.4, 0.3, 0.2, 0.1), {"top_p": 0.8}, {0, 1, 2}),
        (create_log_probs(0.4, 0.3, 0.2, 0.1), {"top_p": 0.7}, {0, 1}),
        (create_log_probs(0.5, 0.25, 0.125, 0.125), {"top_p": 0.75}, {0, 1}),
        (create_log_probs(0.5, 0.25, 0.125, 0.125), {"top_p": 0.76}, {0, 1, 2, 3}),
        (create_log_probs(0.5, 0.25, 0.125, 0.125), {"min_p": 0.5}, {0, 1}),
        (create_log_probs(0.4, 0.3, 0.2, 0.1), {"top_k": 2, "top_p": 0.5}, {0}),
        (create_log_probs(0.5, 0.3, 0.12, 0.08), {"top_p": 0.6, "min_p": 0.3}, {0, 1}),
        (create_logits(0, -0.0, 0, 0), {"top_p": 0.5}, {0, 1, 2, 3}),
        (create_logits(1, 2, 1, 0), {"top_k": 2}, {0, 1, 2}),
        (create_logits(1, 2, 1, 0), {"top_k": 99}, {0, 1, 2, 3}),
        (create_logits(2, 2, 1), {"top_k": 1}, {0}),
        (create_logits(1, 2, 2), {"temperature": 0, "top_p": 0.9, **TEMPERATURE_LAST}, {1}),
        (create_logits(1, 2, 2), {"min_p": 1}, {1, 2}),
        (create_logits(9, 10, dtype=torch.float16), {"temperature": 1e-4}, {1}),
        (create_logits(9, 10, dtype=torch.float16), {"temperature": 1e-38}, {1}),
        (create_logits(10, 9, 10), {"temperature": 1e-300, "top_p": 0.9}, {0, 2}),
        (create_logits(-3, -9, -1e9, -INF), {"temperature": 1e300, "top_k": 3}, {0, 1}),
        (
            create_logits(0, 1, -65504, dtype=torch.float16),
            {"temperature": 1e9, "top_p": 0.99},
            {0, 1},
        ),
        (create_logits(0, 1, -1e9, dtype=torch.bfloat16), {"temperature": 1e30}, {0, 1}),
        (create_logits(5), {"top_p": 0.5, "top_k": 2}, {0}),
    ],
)
def test_filters_keep_the_expected_tokens(backend, row, settings, expected_tokens):
    assert backend.find_drawn_tokens(row, **settings) == expected_tokens
    assert (
        set(sampling_probs(row.to(backend.device), **settings).nonzero()[:, 0].tolist())
        == expected_tokens
    )


@pytest.mark.parametrize("top_p", [0, 1e-7])
def test_tiny_top_p_keeps_the_most_likely_token(backend, top_p):
    row = torch.randn(4096).bfloat16()
    row[1234] = 6
    assert backend.find_drawn_tokens(row, top_p=top_p) == {1234}


def test_greedy_and_sampled_rows_share_a_batch(backend):
    batch = create_logits([0, -INF, -INF], [1, 2, 2]).repeat(50, 1)
    tokens = backend(batch, temperature=(torch.arange(100) < 80).float())
    assert set(tokens[::2].tolist()) == {0}
    assert set(tokens[1:80:2].tolist()) == {0, 1, 2} and set(tokens[81::2].tolist()) == {1}


def matches_distribution(tokens, probs):
    """Return whether all likely and no filtered tokens occur, and a chi-squared test passes."""
    counts = np.bincount(tokens, minlength=len(probs))
    if not counts[probs * len(tokens) > 13].all():
        return False
    order = np.argsort(-probs, kind="stable")[: (probs > 0).sum()]
    min_bin_probability = max(0.02, 10 / len(tokens))
    group = np.unique(
        (probs[order].cumsum() - probs[order]) // min_bin_probability, return_inverse=True
    )[1]
    if counts[order].sum() < len(tokens) or not group.any():
        return counts[order].sum() == len(tokens)
    observed, expected = np.bincount(group, counts[order]), np.bincount(group, probs[order])
    return chisquare(observed, expected * len(tokens)).pvalue > 1e-4


# There are ties at the cutoffs, and the token that crosses top-p has a large probability.
TIED_LOGITS = create_logits(
    0.5, 2, -1, 1.25, 0.5, -INF, 1.75, 0, -0.25, 0.5, 1, -2, dtype=torch.bfloat16
)
SETTINGS = [
    {"temperature": 1.3},
    {"temperature": 0.6, "top_p": 0.75},
    {"temperature": 0.6, "top_p": 0.75, **TEMPERATURE_LAST},
    {"temperature": 2, "top_k": 5},
    {"temperature": 2, "top_k": 4, "top_p": 0.7},
    {"temperature": 3, "top_p": 0.9, "min_p": 0.55},
    {"temperature": 3, "top_k": 9, "top_p": 0.99, "min_p": 0.2, **TEMPERATURE_LAST},
]


@pytest.mark.parametrize("settings", SETTINGS)
def test_token_frequencies_match_the_oracle(backend, settings):
    tokens = backend(TIED_LOGITS.expand(backend.limit_draw_count(4096), -1), **settings)
    assert matches_distribution(tokens, oracles.compute_sampling_probs(TIED_LOGITS, **settings))


@pytest.mark.parametrize("draw_count", [4096, 409])
def test_frequency_check_rejects_wrong_distributions(draw_count):
    settings = {"temperature": 0.6, "top_p": 0.75, **TEMPERATURE_LAST}
    tokens, expected_probs = (
        sample(TIED_LOGITS.expand(draw_count, -1), **settings),
        oracles.compute_sampling_probs(TIED_LOGITS, **settings),
    )
    without_crossing, without_a_tie = expected_probs.copy(), expected_probs.copy()
    without_crossing[TIED_LOGITS == 0.5] = without_a_tie[9] = 0
    wrong_order = oracles.compute_sampling_probs(TIED_LOGITS, 0.6, top_p=0.75)
    for wrong_probs in (without_crossing, without_a_tie, wrong_order):
        wrong_probs = wrong_probs / wrong_probs.sum()
        assert not matches_distribution(tokens, wrong_probs)
        assert not matches_distribution(
            torch.multinomial(torch.tensor(wrong_probs), draw_count, True), expected_probs
        )
    assert matches_distribution(tokens, expected_probs)


def test_per_row_settings_and_seeds_match_the_oracle(backend):
    row_settings = [
        {"temperature": 1, "top_k": 0, "top_p": 1, "min_p": 0} | settings for settings in SETTINGS
    ]
    row_settings = [settings for settings in row_settings if "order" not in settings]
    row_count = backend.limit_draw_count(1000)
    row_settings_tensors = {
        name: torch.tensor([float(settings[name]) for settings in row_settings] * row_count)
        for name in row_settings[0]
    }
    tokens = backend(
        TIED_LOGITS.expand(5 * row_count, -1),
        **row_settings_tensors,
        seed=torch.arange(5 * row_count),
    )
    for i, settings in enumerate(row_settings):
        assert matches_distribution(
            tokens[i::5], oracles.compute_sampling_probs(TIED_LOGITS, **settings)
        )


@pytest.mark.parametrize(
    ("logit_scale", "settings"),
    [
        (3, {"temperature": 0.8, "top_p": 0.9}),
        (0.01, {"top_p": 0.99}),
        (0.01, {"top_p": 0.003}),
        (0, {"top_p": 0.5, "top_k": 7}),
        (2, {"temperature": 50, "top_p": 0.3, **TEMPERATURE_LAST}),
        (1, {"top_k": 20, "top_p": 0.8}),
        (1, {"top_k": 700, "top_p": 0.5, "min_p": 0.2}),
    ],
)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_long_row_frequencies_match_the_oracle(backend, logit_scale, settings, dtype):
    row = (logit_scale * torch.randn(2111)).to(dtype)
    row[-1] = row.max()  # A maximum in the last, partial block.
    probs = oracles.compute_sampling_probs(row, **settings)
    draw_count = 40 if backend.is_interpreted else 3000
    assert matches_distribution(backend(row.expand(draw_count, -1), **settings), probs)


@pytest.mark.parametrize("random_bits", [0, 2**53 - 1])
@pytest.mark.parametrize("settings", [{}, {"top_p": 0.5}, {"top_k": 2}, {"min_p": 0.5}])
def test_extreme_random_bits_draw_a_kept_token(backend, random_bits, settings, monkeypatch):
    monkeypatch.setattr(
        functional,
        "create_random_source",
        lambda *_: RandomSource(torch.full((1, 2), random_bits, device=backend.device)),
    )
    row = torch.full((3000,), -INF)
    row[[300, 1000, 1001, 2900]] = create_logits(-1, 2, 2, -1)
    assert oracles.compute_sampling_probs(row, **settings)[backend(row, **settings)] > 0


def test_tokens_below_float32_resolution_can_be_drawn(backend, monkeypatch):
    random_bits = torch.full((1, 2), 2**53 - 2**21, device=backend.device)  # 1 - 2^-32
    monkeypatch.setattr(functional, "create_random_source", lambda *_: RandomSource(random_bits))
    assert (
        backend(create_log_probs(1, 2.0**-30)) == 1 and backend(create_log_probs(1, 2.0**-34)) == 0
    )


def test_views_draw_the_tokens_of_contiguous_copies(backend):
    storage = torch.randn(2, 2, 2, 40)
    draw_tokens = partial(backend, top_k=9, top_p=0.9, seed=5)
    for view in (
        storage[:, :, -1],
        storage[..., ::3],
        storage[0, 0, 0],
        storage.view(2, 2, 40, 2).mT,
        storage.half()[..., 1:8],
        storage[:0],
    ):
        original_view, tokens = view.clone(), draw_tokens(view)
        assert (tokens.shape, tokens.dtype) == (view.shape[:-1], torch.long)
        assert torch.equal(tokens, draw_tokens(view.contiguous().float().requires_grad_()))
        assert torch.equal(view, original_view)


@pytest.mark.parametrize("vocab_size", [30, 2500])
def test_seeded_row_is_independent_of_its_batch(backend, vocab_size):
    row_count = 4 if backend.is_interpreted else 60
    batch = torch.randn(row_count, vocab_size).bfloat16()
    row_settings_tensors = {
        "seed": torch.randint(-(2**63), 2**63 - 1, (row_count,)),
        "offset": torch.randint(3, (row_count,)),
        "temperature": torch.rand(row_count) + 0.5,
        "top_k": torch.tensor([0, 5, 40, 900]).repeat(row_count // 4),
        "top_p": torch.tensor([1, 0.3, 0.9]).repeat(row_count)[:row_count],
    }
    state, batch_tokens = torch.get_rng_state(), backend(batch, **row_settings_tensors)
    assert torch.equal(state, torch.get_rng_state())
    for i in range(row_count):
        row_settings = {name: values[i].item() for name, values in row_settings_tensors.items()}
        assert backend(batch[i], **row_settings) == batch_tokens[i]


def test_none_and_minus_one_disable_a_setting(backend):
    batch, draw_tokens = torch.randn(6, 50), partial(backend, seed=4)
    names = ("temperature", "top_k", "top_p", "min_p")
    for disabled_settings in (
        dict.fromkeys(names),
        {name: [None] * 6 for name in names},
        {name: np.array([None] * 6) for name in names},
        {"top_k": -1},
        {"top_k": torch.full((6,), -1)},
    ):
        assert torch.equal(draw_tokens(batch, **disabled_settings), draw_tokens(batch))
    mixed = draw_tokens(batch, temperature=[None, 0] * 3, top_k=[-1, None] * 3)
    assert torch.equal(
        mixed, torch.where(torch.arange(6) % 2 == 0, draw_tokens(batch), batch.argmax(1))
    )


@pytest.mark.parametrize("side", [-1, 1])
@pytest.mark.parametrize("size", [40, 6000])
def test_top_p_limit_is_decided_in_float64(backend, side, size):
    """The mass above the third token is within 1e-11 of the limit, below float32's resolution."""
    for seed in range(2 if backend.is_interpreted else 6):
        row = torch.randn(size, generator=torch.Generator().manual_seed(seed)) - math.log(size) - 4
        row[[3, 11, 30]] = create_logits(0.1, 0.05, 0)
        top_p = oracles.compute_sampling_probs(row, 0.9)[[3, 11]].sum() + 1e-6 + side * 1e-11
        settings, expected_tokens = (
            {"temperature": 0.9, "top_p": top_p},
            {3, 11, 30} if side > 0 else {3, 11},
        )
        assert (
            set(backend(row.expand(backend.limit_draw_count(320), -1), **settings).tolist())
            == expected_tokens
        )


def test_arrays_and_lists_equal_tensor_settings():
    batch, temperature = torch.randn(2, 50), np.array([2.0, 0.5])
    expected = sample(
        batch,
        temperature=torch.tensor([0.5, 2]),
        top_k=torch.tensor([0, 5]),
        seed=torch.tensor([-1, 3]),
    )
    assert torch.equal(
        sample(batch, temperature=temperature[::-1], top_k=[None, 5], seed=[2**64 - 1, 3]), expected
    )
    assert sample(batch[:0], seed=[]).shape == (0,)
    assert torch.equal(sample(batch, seed=np.int64(3)), sample(batch, seed=3))


def test_zero_cutoff_is_correct_with_denormals_flushed():
    row = -torch.rand(2000) - 1
    row[0], row[7] = -INF, 0
    torch.set_flush_denormal(True)
    try:
        assert sample(row, min_p=1) == 7
    finally:
        torch.set_flush_denormal(False)


def test_generator_state_determines_the_tokens(backend):
    generator = torch.Generator(backend.device)
    first, second = (backend(torch.zeros(50, 9), generator=generator.manual_seed(1)) for _ in "12")
    assert torch.equal(first, second)
    assert not torch.equal(first, backend(torch.zeros(50, 9), generator=generator))


@pytest.mark.parametrize("settings", [{}, {"top_p": 0.9}, {"top_k": 3}, {"temperature": 0}])
@pytest.mark.parametrize("vocab_size", [5, 1999])
def test_invalid_rows_raise_or_yield_minus_one(backend, settings, vocab_size, monkeypatch):
    batch = torch.randn(5, vocab_size).bfloat16()
    batch[1, -1], batch[2, 0], batch[3] = math.nan, INF, -1e9
    if backend.device == "cpu" and not backend.is_interpreted:
        for i, cause in enumerate(["NaN", r"\+inf", "only masked"], 1):
            with pytest.raises(ValueError, match=f"got {cause}.* in row 0"):
                backend(batch[i], **settings)
            with pytest.raises(ValueError, match=f"got {cause}.* in row 1"):
                sampling_probs(batch[[0, i]], **settings)
    monkeypatch.setattr(functional, "can_read_without_sync", lambda _: False)
    assert backend(batch, **settings).clamp(max=0).tolist() == [0, -1, -1, -1, 0]


@pytest.mark.slow
def test_last_token_of_a_large_vocabulary_is_drawn(backend):
    size = 2**17 + 1 if backend.is_interpreted else 2**24 + 1
    row = torch.full((size,), -30, dtype=torch.bfloat16)
    row[-1] = 0
    assert backend(row, **({} if backend.is_interpreted else {"top_p": 0.9})) == size - 1


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"temperature": -1}, "temperature must be finite and at least 0, got -1"),
        ({"temperature": math.nan}, "temperature must"),
        ({"temperature": INF}, "temperature must"),
        ({"temperature": torch.tensor([1, -2.0])}, "got -2 in row 1"),
        ({"temperature": np.float32("inf")}, "temperature must"),
        ({"min_p": ["none", 0.1]}, "min_p must contain real numbers"),
        ({"top_p": 1.1}, "top_p must be between 0 and 1"),
        ({"top_p": "0.9"}, "top_p must"),
        ({"min_p": -0.1}, "min_p must"),
        ({"top_k": -2}, "top_k must"),
        ({"top_k": 2.5}, "an integer"),
        ({"top_p": torch.ones(3)}, r"one value per row, shape \(2,\)"),
        ({"order": "top_p_first"}, "order must be one of"),
        ({"backend": "gpu"}, "backend must be one of"),
        ({"seed": torch.rand(2)}, "contain an integer for each"),
        ({"offset": 3}, "offset needs seed"),
        ({"seed": 1, "offset": [0.5, 1]}, "offset must be an int"),
        ({"seed": 1, "offset": [1, 2, 3]}, "offset must be a number or have one value per row"),
        ({"seed": 1, "generator": torch.Generator()}, "not both"),
    ],
)
def test_invalid_settings_raise(settings, message):
    with pytest.raises(ValueError, match=message):
        sample(torch.zeros(2, 3), **settings)


@pytest.mark.parametrize(
    "invalid_logits", [torch.tensor(1.0), torch.zeros(2, 0), torch.tensor([1, 2])]
)
def test_invalid_logits_raise(invalid_logits):
    with pytest.raises(ValueError, match="logits must be floating-point, of shape"):
        sample(invalid_logits)


@given(
    st.lists(st.integers(-40, 40), min_size=1, max_size=60),
    st.sampled_from([0, 0.05, 0.7, 1, 9]),
    st.integers(0, 20),
    st.floats(0, 1),
    st.sampled_from([0, 0, 0.01, 0.3]),
    st.sampled_from(["temperature_first", "temperature_last"]),
)
def test_probabilities_match_the_oracle(values, temperature, top_k, top_p, min_p, order):
    row = torch.tensor(values, dtype=torch.float64) / 8
    settings = {
        "temperature": temperature,
        "top_k": top_k,
        "top_p": top_p,
        "min_p": min_p,
        "order": order,
    }
    expected = oracles.compute_sampling_probs(row, **settings)
    np.testing.assert_allclose(sampling_probs(row, **settings), expected, atol=1e-12)
    for name in ("cpu", "cuda", "reference"):
        assert expected[sample(row.expand(50, -1), **settings, backend=name)].min() > 0


def test_bfloat16_keeps_what_float64_keeps(device):
    row = (2 * torch.randn(32000)).bfloat16()
    probs, expected = (
        sampling_probs(row.to(device), top_p=0.99),
        oracles.compute_sampling_probs(row, top_p=0.99),
    )
    np.testing.assert_allclose(probs.cpu(), expected, rtol=1e-5)


def test_long_rows_are_never_sorted(monkeypatch):
    sorted_widths, original_function = [], sorting.sample_tokens
    monkeypatch.setattr(
        sorting,
        "sample_tokens",
        lambda logits, *args: (
            sorted_widths.append(logits.shape[1]) or original_function(logits, *args)
        ),
    )
    monkeypatch.setattr(reference, "sample_tokens", None)
    settings = {
        "top_k": torch.tensor([0, 50, 1, 9000]),
        "seed": torch.arange(4),
        **TEMPERATURE_LAST,
    }
    sample(torch.randn(4, 50000), temperature=torch.rand(4), top_p=0.9, **settings)
    assert len(sorted_widths) == 1 and sorted_widths[0] < 100


def test_seed_and_offset_pairs_are_independent_streams(backend):
    seeds = torch.tensor([7, 7 + 2**32, 7 + 2**40, 8, 0])
    step_count = 8 if backend.is_interpreted else 400
    offsets = torch.arange(step_count)
    logits = torch.zeros(len(seeds), step_count, 1024)
    tokens = backend(logits, seed=seeds[:, None].expand(-1, step_count), offset=offsets[None])
    for shift in (0, 1):  # Also against the next step of every stream, including its own.
        matches = (tokens[:, None] == tokens.roll(shift, 1)).double().mean(2)
        assert (matches if shift else matches.fill_diagonal_(0)).max() < 0.01 + 1 / step_count
    assert chisquare(np.bincount(tokens.flatten() // 256, minlength=4)).pvalue > 1e-4
    assert torch.equal(tokens[:, 0], backend(logits[:, 0], seed=seeds))
    assert torch.equal(tokens[:, 5], backend(logits[:, 0], seed=seeds, offset=5))


def test_batch_seed_rows_and_offsets_do_not_collide():
    tokens = [sample(torch.zeros(8, 1000), seed=3, offset=offset) for offset in range(8)]
    assert len(torch.cat(tokens).unique()) > 56


def test_none_seed_uses_the_global_generator(backend):
    def draw_tokens(global_seed):
        torch.manual_seed(global_seed)
        return backend(torch.zeros(3, 1000), seed=[1, None, 3], offset=2).tolist()

    first, second = draw_tokens(0), draw_tokens(1)
    assert first == draw_tokens(0) and first[1] != second[1]
    assert (
        first[::2] == second[::2] == backend(torch.zeros(2, 1000), seed=[1, 3], offset=2).tolist()
    )


@pytest.mark.parametrize("settings", [{"top_p": 0.9}, {"top_k": 3}, {"temperature": 1e-3}])
def test_filtered_probabilities_pass_no_gradient(settings):
    logits = torch.randn(2, 30, dtype=torch.float64).index_fill(1, torch.tensor(0), -INF)
    probs = sampling_probs(logits.requires_grad_(), **settings)
    is_kept, temperature = probs > 0, settings.get("temperature", 1)
    log_probs = (logits / temperature).masked_fill(~is_kept, -INF).log_softmax(1)
    expected_entropy = -(log_probs.exp() * log_probs.where(is_kept, 0)).sum()
    entropies = torch.special.entr(probs).sum(), expected_entropy
    torch.testing.assert_close(*(torch.autograd.grad(entropy, logits) for entropy in entropies))


def test_probabilities_are_differentiable_in_the_temperature():
    logits = torch.randn(2, 9, dtype=torch.float64).index_fill(1, torch.tensor(0), -INF)
    temperature = torch.tensor([0.7, 2.0], dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(
        lambda temperature: sampling_probs(logits, temperature=temperature, top_k=4), temperature
    )


@pytest.mark.parametrize("mode", ["processed", "raw"])
@pytest.mark.parametrize("vocab_size", [12, 9000])
def test_sample_with_log_probs_matches_sample_and_the_oracle(backend, mode, vocab_size):
    row_settings = [
        {"temperature": 0, "top_k": 0, "top_p": 1, "min_p": 0},
        {"temperature": 0.7, "top_k": 0, "top_p": 0.9, "min_p": 0},
        {"temperature": 2, "top_k": 4, "top_p": 0.8, "min_p": 0.01},
        {"temperature": 1.5, "top_k": 0, "top_p": 1, "min_p": 0},
    ]
    logits = (3 * torch.randn(4, vocab_size)).bfloat16()
    logits[0], logits[1, -1], logits[2, [1, -2]] = logits[0].round(), 12, logits[2].max()
    logits[3, 3:], logits[3, 7] = -INF, -0.0
    tensors = {name: [row[name] for row in row_settings] for name in row_settings[0]}
    for order, top_n in [("temperature_first", min(64, vocab_size)), ("temperature_last", 5)]:
        options = {**tensors, "order": order, "seed": 3, "offset": 9}
        output = backend.sample_with_log_probs(logits, top_n=top_n, log_prob_mode=mode, **options)
        expected = [
            oracles.compute_sampling_log_probs(
                row, **({} if mode == "raw" else settings), order=order
            )
            for row, settings in zip(logits, row_settings, strict=True)
        ]
        top_tokens = logits.argsort(dim=1, descending=True, stable=True)[:, :top_n]
        assert torch.equal(output.tokens, backend(logits, **options))
        assert torch.equal(output.top_tokens, top_tokens)
        np.testing.assert_allclose(
            torch.cat([output.log_probs[:, None], output.top_log_probs], 1),
            np.take_along_axis(np.stack(expected), np.c_[output.tokens, top_tokens], 1),
            rtol=1e-5,
        )


def test_sample_with_log_probs_keeps_leading_axes_and_has_no_gradient(backend):
    for shape, top_n in [((7,), 2), ((2, 3, 7), 0), ((0, 7), 1), ((2, 1, 700), 3)]:
        logits = torch.randn(shape, requires_grad=True)
        output = backend.sample_with_log_probs(logits, top_n=top_n)
        expected = logits.detach().log_softmax(-1)
        torch.testing.assert_close(
            output.log_probs, expected.gather(-1, output.tokens[..., None])[..., 0]
        )
        torch.testing.assert_close((output.top_log_probs, output.top_tokens), expected.topk(top_n))
        assert not output.log_probs.requires_grad and all(field.is_contiguous() for field in output)


@pytest.mark.parametrize("mode", ["processed", "raw"])
def test_sample_with_log_probs_marks_invalid_rows(backend, mode, monkeypatch):
    logits = torch.randn(3, 700)
    logits[1, 5], logits[2] = math.nan, -INF
    with pytest.raises(ValueError, match="got NaN in row 1"):
        sample_with_log_probs(logits, top_n=2, log_prob_mode=mode)
    monkeypatch.setattr(functional, "can_read_without_sync", lambda _: False)
    output = backend.sample_with_log_probs(logits, top_n=2, log_prob_mode=mode)
    for values in (output.tokens < 0, output.log_probs.isnan()):
        assert values.tolist() == [False, True, True]
    for values in (output.top_tokens < 0, output.top_log_probs.isnan()):
        assert values.tolist() == [[False] * 2, [True] * 2, [True] * 2]


@pytest.mark.parametrize(
    "options", [{"top_n": -1}, {"top_n": [1]}, {"top_n": 4}, {"log_prob_mode": "logits"}]
)
def test_invalid_log_prob_options_raise(options):
    with pytest.raises(ValueError, match=f"{next(iter(options))} must"):
        sample_with_log_probs(torch.zeros(3), **options)
