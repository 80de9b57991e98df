import os
import shlex
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch
from hypothesis import settings

from tempscale_torch import devices
from tempscale_torch.cli import main

os.environ["MPLBACKEND"] = "Agg"
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"

settings.register_profile("quick", max_examples=40, derandomize=True, deadline=None, database=None)
settings.load_profile("quick")

REAL_GPU_MARKS = [pytest.mark.gpu, pytest.mark.real_gpu]


@pytest.fixture(scope="session", autouse=True)
def _speed_up_triton_interpreter():
    """Patch `triton.language` once per module and launch, instead of at every device function call.

    The repeated patches have no effect, and take 60 % of the interpreter's time.
    """
    if not find_spec("triton") or torch.cuda.is_available():
        return
    from triton.runtime import interpreter

    patch_language, launch_grid = interpreter._patch_lang, interpreter.GridExecutor.__call__
    patched_modules = set()

    def patch_language_once(function):
        if function.__module__ in patched_modules:
            return None
        patched_modules.add(function.__module__)
        return patch_language(function)

    def reset_and_launch_grid(executor, *args, **kwargs):
        patched_modules.clear()
        return launch_grid(executor, *args, **kwargs)

    interpreter._patch_lang = patch_language_once
    interpreter.GridExecutor.__call__ = reset_and_launch_grid


def pytest_addoption(parser):
    parser.addoption("--fake-cuda", action="store_true", help="run the GPU tests on fake_cuda.py")


def pytest_collection_modifyitems(config, items):
    """Select the fake CUDA tests or all others: the fake device patches the whole process."""
    for item in items:
        if "data_directory" in getattr(item, "fixturenames", ()):
            item.add_marker("data")

    def is_selected(item):
        marks = {mark.name for mark in item.iter_markers()}
        if uses_fake_cuda(item):
            return "operation_counts" in marks or ("gpu" in marks and "real_gpu" not in marks)
        return "operation_counts" not in marks

    config.hook.pytest_deselected(items=[item for item in items if not is_selected(item)])
    items[:] = filter(is_selected, items)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not (torch.cuda.is_available() or uses_fake_cuda(item)):
        pytest.skip("needs a CUDA device")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    """Fail a skipped test of the kind that TEMPSCALE_NO_SKIPS names: "gpu" or "cpu".

    A test that needs the data directory may still skip if TEMPSCALE_DATA is unset.
    """
    report = yield
    if item.get_closest_marker("data") and "TEMPSCALE_DATA" not in os.environ:
        return report
    kind = "gpu" if item.get_closest_marker("gpu") and not uses_fake_cuda(item) else "cpu"
    if report.skipped and os.environ.get("TEMPSCALE_NO_SKIPS") == kind:
        report.outcome, report.longrepr = "failed", f"skipped: {report.longrepr}"
    return report


def uses_fake_cuda(item):
    return item.config.getoption("--fake-cuda")


@pytest.fixture(autouse=True)
def fake_cuda(request, monkeypatch):
    """Yield the `FakeCuda` of this test, with the kernels disabled, or None in an ordinary run."""
    torch.manual_seed(0)
    if not uses_fake_cuda(request):
        yield None
        return
    from support.fake_cuda import FakeCuda

    monkeypatch.setenv("TEMPSCALE_TRITON", "0")
    with FakeCuda() as gpu:
        monkeypatch.setattr(torch, "Generator", gpu.generator)
        yield gpu


@pytest.fixture
def fake_cuda_kernels(fake_cuda, monkeypatch):
    """Return `fake_cuda` with the kernels enabled at every size. A launch is one operation."""
    monkeypatch.setenv("TEMPSCALE_TRITON", "1")
    return fake_cuda


def configure_backend(request, monkeypatch):
    """Select the code path that the fixture parameter names, and return its device type."""
    monkeypatch.setenv("TEMPSCALE_TRITON", "1" if request.param == "triton" else "0")
    monkeypatch.setattr("tempscale_torch.data.rows._MAX_HOST_LOGIT_COUNT", 0)
    if request.param == "interpreted":
        pytest.importorskip("triton")
        if torch.cuda.is_available():
            pytest.skip("Triton compiles the kernels when a GPU is present")
        monkeypatch.setattr(
            devices, "should_use_triton", lambda logits, *_, **__: logits.dtype != torch.float64
        )
    return "cpu" if request.param in ("cpu", "interpreted") else "cuda"


INTERPRETED = pytest.param("interpreted", marks=pytest.mark.slow)
NATIVE_CUDA = pytest.param("cuda", marks=pytest.mark.gpu)
TRITON_CUDA = pytest.param("triton", marks=REAL_GPU_MARKS)


@pytest.fixture(params=["cpu", NATIVE_CUDA, TRITON_CUDA])
def device(request, monkeypatch):
    """Run on the CPU, on CUDA with PyTorch, and on CUDA with the kernels."""
    return configure_backend(request, monkeypatch)


@pytest.fixture(params=[INTERPRETED, TRITON_CUDA])
def kernel_device(request, monkeypatch):
    """Run the kernels in Triton's interpreter and on a GPU."""
    return configure_backend(request, monkeypatch)


@pytest.fixture(params=["cpu", INTERPRETED, NATIVE_CUDA, TRITON_CUDA])
def any_backend_device(request, monkeypatch):
    """Run as `device` does and in the interpreter, which needs small inputs."""
    return configure_backend(request, monkeypatch)


@pytest.fixture(
    params=["cpu", INTERPRETED, pytest.param("cuda", marks=REAL_GPU_MARKS), TRITON_CUDA]
)
def autograd_device(request, monkeypatch):
    """Run as `any_backend_device` does, except on the fake device, which has no backward pass."""
    return configure_backend(request, monkeypatch)


@pytest.fixture
def run_cli(capsys, tmp_path, monkeypatch):
    """Return a function from a command line to its exit status, stdout and stderr."""
    monkeypatch.chdir(tmp_path)
    return lambda command_line: (main(shlex.split(command_line)), *capsys.readouterr())


@pytest.fixture(scope="session")
def data_directory():
    if "TEMPSCALE_DATA" not in os.environ:
        pytest.skip("TEMPSCALE_DATA is not set")
    return Path(os.environ["TEMPSCALE_DATA"])
