"""Inputs and assertions shared by several test files."""

import json
import math

import numpy as np
import pytest
import torch

# T on the validation rows, then on the test rows: NLL before, NLL after, ECE before, ECE after.
REAL_SET_METRICS = {
    "cifar10_resnet50_focal": (1.062584, 0.175509, 0.173842, 0.015516, 0.009721),
    "cifar10_resnet20": (1.716228, 0.254437, 0.214999, 0.038245, 0.004573),
    "cifar100_vgg19_bn": (2.166453, 1.799897, 1.146891, 0.193840, 0.042215),
    "agnews_gpt2": (1.379487, 1.119357, 1.098356, 0.181984, 0.108912),
    "sst2_gpt2": (1.863142, 0.627187, 0.589560, 0.194095, 0.194826),
    "pneumoniamnist_resnet50": (3.146326, 0.670980, 0.301350, 0.092317, 0.053170),
    "imdb_cleanlab": (1.750897, 0.294547, 0.260107, 0.037524, 0.016241),
    "20news_cleanlab_zeros": (0.404386,),
}


def load_real_logits(data_directory, name):
    """Return the logits, targets and validation-row mask of a real data set."""
    archive = np.load(next(data_directory.glob(f"*logits/{name}.npz")))
    logits = (
        torch.tensor(archive["logits"])
        if "logits" in archive
        else torch.tensor(archive["probs"]).log()
    )
    return logits, torch.tensor(archive["labels"]).long(), torch.tensor(archive["is_val"]).bool()


def build_rows_with_optimum(temperature, dtype=torch.float32):
    """Return the logits and targets of four rows whose optimal T is `temperature`."""
    logits = torch.tensor([[temperature * math.log(3), 0.0]] * 4, dtype=dtype)
    return logits, torch.tensor([0, 0, 0, 1])


def generate_multiclass_data(row_count, class_count, temperature=1.7, seed=0, spread=3.0):
    """Return logits that are calibrated at `temperature`, and their targets.

    `spread` is the standard deviation of the calibrated logits.
    """
    generator = torch.Generator().manual_seed(seed)
    logits = spread * torch.randn(row_count, class_count, generator=generator)
    return temperature * logits, torch.multinomial(logits.softmax(1), 1, generator=generator)[:, 0]


def generate_multilabel_data(row_count, label_count, temperature=2.0):
    """Return sigmoid logits that are calibrated at `temperature`, and their targets."""
    logits = 2 * torch.randn(row_count, label_count)
    return temperature * logits, torch.bernoulli(logits.sigmoid())


def build_tiny_gpt():
    """Return an untrained GPT-2, and `(16, 24)` token ids sampled from it at T = 2."""
    transformers = pytest.importorskip("transformers")
    config = transformers.GPT2Config(
        vocab_size=200, n_embd=16, n_layer=1, n_head=2, initializer_range=0.8, bos_token_id=None,
        eos_token_id=None, n_positions=64,
    )  # fmt: skip
    model = transformers.GPT2LMHeadModel(config).eval()
    input_ids = torch.randint(200, (16, 1))
    with torch.no_grad():
        for _ in range(23):
            next_ids = (model(input_ids).logits[:, -1] / 2).softmax(1).multinomial(1)
            input_ids = torch.cat([input_ids, next_ids], 1)
    return model, input_ids


def approx_relative(expected, rel=1e-5):
    """Return `pytest.approx` with no absolute tolerance, so that 0 does not match a tiny value."""
    return pytest.approx(expected, rel=rel, abs=0)


def parse_cli_json(cli_result):
    """Assert that a `run_cli` call succeeded, and parse its standard output as strict JSON."""
    exit_status, stdout, _ = cli_result
    assert exit_status == 0
    return json.loads(stdout, parse_constant=pytest.fail)
