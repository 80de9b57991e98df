"""Reading NumPy, torch and safetensors files."""

import pickle
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import safetensors.torch
import torch
from support.cli import LOGITS, TARGET, assert_fails, assert_fits, build_frame

from tempscale_torch.cli import array_io

LOGITS, TARGET = torch.from_numpy(LOGITS), torch.from_numpy(TARGET)


@pytest.mark.parametrize(
    "arguments",
    [
        "val.npz",
        "probs.npz",
        "named.npz --logits-key p --labels-key truth --probs",
        "split.npz --weights-key is_val",
        "padded.npz",
        "VAL.PTH",
        "val.safetensors",
        "transposed.npy labels.npy --class-dim 0",
        "logits.pt labels.pt",
    ],
)
def test_each_array_format_gives_the_same_temperature(run_cli, arguments):
    probs, padding = LOGITS.softmax(1), torch.full((9, 3), -100)
    np.savez("val.npz", logits=LOGITS, labels=TARGET)
    np.savez_compressed("probs.npz", probs=probs, target=TARGET[:, None].float())
    np.savez("named.npz", p=probs, truth=TARGET, unused=np.array([{}]))
    doubled = {"logits": LOGITS.repeat(2, 1), "labels": np.append(TARGET, TARGET * 0)}
    np.savez("split.npz", **doubled, is_val=np.arange(400) < 200)
    np.savez("padded.npz", probs=torch.cat([probs, padding]), labels=np.append(TARGET, [-100] * 9))
    torch.save({"logits": LOGITS.clone().requires_grad_(), "targets": TARGET.tolist()}, "VAL.PTH")
    safetensors.torch.save_file({"logits": LOGITS, "labels": TARGET}, "val.safetensors")
    np.save("transposed.npy", LOGITS.numpy().T)
    np.save("labels.npy", TARGET)
    torch.save(LOGITS, "logits.pt")
    torch.save(TARGET.bfloat16(), "labels.pt")
    assert_fits(run_cli, arguments)


def split_into_batches(batch_size):
    return list(zip(LOGITS.split(batch_size), TARGET.split(batch_size), strict=True))


@pytest.mark.parametrize(
    "content",
    [
        {"Logits": LOGITS, "label": TARGET},
        {"logits": LOGITS, "labels": TARGET, "loss": np.float64(0.5), "names": np.array(["a"])},
        {"predictions": LOGITS.numpy(), "label_ids": TARGET.numpy(), "metrics": {"loss": 1.0}},
        {"logits": list(LOGITS.split(64)), "y": list(TARGET.split(64))},
        {"logits": [batch.numpy() for batch in LOGITS.split(50)], "labels": TARGET},
        {"logits": list(LOGITS), "labels": list(TARGET)},
        (LOGITS.numpy(), TARGET.numpy()),
        (list(LOGITS.split(100)), list(TARGET.split(100))),
        split_into_batches(64),
        split_into_batches(100),
        [{"logits": logits, "labels": labels} for logits, labels in split_into_batches(50)],
    ],
)
def test_each_checkpoint_structure_gives_the_same_temperature(run_cli, content):
    torch.save(content, "val.pt")
    assert assert_fits(run_cli, "val.pt")["fit"]["n_examples"] is None


def test_legacy_checkpoint_error_explains_how_to_resave(run_cli):
    # A non-zip checkpoint starts with this pickled magic number.
    Path("old.pth").write_bytes(pickle.dumps(torch.serialization.MAGIC_NUMBER, protocol=2))
    assert_fails(run_cli, "fit old.pth", r"legacy non-zip checkpoint.*re-save it: torch\.save")


@pytest.mark.filterwarnings("ignore:.*sparse")
@pytest.mark.parametrize(
    ("logits", "pattern"),
    [
        (LOGITS.to(torch.float8_e4m3fn), "float8"),
        (LOGITS.to_sparse(), "dense"),
        (LOGITS[:1].expand(10**10, 3), "expansion limit"),
        ([LOGITS, LOGITS[:, :2]], "differ in shape"),
    ],
    ids=["float8", "sparse", "stride_0", "ragged"],
)
def test_unsupported_tensor_is_rejected(run_cli, logits, pattern):
    torch.save({"logits": logits, "labels": TARGET}, "val.pt")
    assert_fails(run_cli, "fit val.pt", pattern)


@pytest.mark.parametrize("suffix", ["npz", "parquet", "csv.gz", "csv.bz2", "csv.zip", "jsonl.gz"])
def test_file_over_the_expansion_limit_is_rejected(run_cli, monkeypatch, suffix):
    monkeypatch.setattr(array_io, "_MIN_EXPANSION_LIMIT", 1 << 16)
    zeros, path = np.zeros((30000, 3)), f"zeros.{suffix}"
    if suffix == "npz":
        np.savez_compressed(path, logits=zeros)
    else:
        frame = build_frame(logits=zeros, target=np.zeros(30000, int))
        frame.to_parquet(path) if suffix == "parquet" else frame.to_csv(path, index=False)
    assert_fails(run_cli, f"fit {path}", "expansion limit")


@pytest.mark.parametrize("error", [MemoryError(), RuntimeError("Default: can't allocate memory")])
def test_allocation_failure_is_not_reported_as_damage(run_cli, monkeypatch, error):
    np.savez("val.npz", logits=LOGITS, labels=TARGET)
    monkeypatch.setattr(np.lib.npyio.NpzFile, "__getitem__", mock.Mock(side_effect=error))
    assert_fails(run_cli, "fit val.npz", "does not fit in memory")


class FileCreatingPayload:
    def __reduce__(self):
        return open, ("executed", "w")


@pytest.mark.parametrize("arguments", ["code.npz", "code.pt", "code.npy labels.npy"])
def test_pickled_code_is_not_executed(run_cli, arguments):
    Path("code.npy").write_bytes(pickle.dumps(FileCreatingPayload()))
    np.savez("code.npz", logits=np.array([FileCreatingPayload()]), labels=TARGET)
    torch.save({"logits": FileCreatingPayload()}, "code.pt")
    np.save("labels.npy", TARGET)
    assert_fails(run_cli, f"fit {arguments}", "pickled objects")
    assert not Path("executed").exists()


@pytest.mark.parametrize("suffix", ["npz", "pt", "safetensors", "parquet", "csv.gz"])
def test_missing_or_truncated_file_is_reported(run_cli, suffix):
    path = Path(f"val.{suffix}")
    assert_fails(run_cli, f"fit {path}", f"{path}: .*No such file")
    np.savez("val.npz", logits=LOGITS)
    torch.save({"logits": LOGITS}, "val.pt")
    safetensors.torch.save_file({"logits": LOGITS}, "val.safetensors")
    build_frame().to_parquet("val.parquet")
    build_frame().to_csv("val.csv.gz")
    path.write_bytes(path.read_bytes()[:-200])
    assert_fails(run_cli, f"fit {path}", "truncated, damaged")


@pytest.mark.parametrize(
    ("arguments", "pattern"),
    [
        ("labels.npy", "second file"),
        ("list.pt", "save a dict"),
        ("val.npz labels.npy", "each must contain one array"),
        ("labels.npy val.npz", "each must contain one array"),
        ("val.npz --labels-key y", "its keys are 'logits', 'labels'. Select one with --labels-key"),
        ("val.npz --columns a", "not a table"),
    ],
)
def test_unusable_file_structure_is_reported(run_cli, arguments, pattern):
    np.savez("val.npz", logits=LOGITS, labels=TARGET)
    np.save("labels.npy", TARGET)
    torch.save([LOGITS] * 3, "list.pt")
    assert_fails(run_cli, f"fit {arguments}", pattern)
