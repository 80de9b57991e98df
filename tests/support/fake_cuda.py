"""A fake CUDA device over CPU storage.

    with FakeCuda() as gpu:
        logits = torch.randn(9, 9, device="cuda")
        with gpu.measure() as counts:
            ...
        print(counts)

Tensors carry real CUDA dispatch keys, so `is_cuda`, `device.type` and CUDA autocast are real.
It raises for mixed devices, `.numpy()`, a generator of the wrong device and, inside `capture()`,
any sync or copy from the host. It counts ATen calls, host syncs, bytes and live memory.

It does not model CUDA's rounding, ops or dtypes that CUDA lacks, time, races, the workspace inside
an op (sort), backward passes, torch.compile. An ATen call is at least one launch; sort is many.
"""

import collections
import contextlib
import ctypes
import functools
import subprocess
import sys
import tempfile
import weakref
from dataclasses import dataclass, field
from pathlib import Path
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map

aten = torch.ops.aten
CUDA, CPU = torch.device("cuda", 0), torch.device("cpu")
_INDEXING_OPS = {"index", "index_put", "index_put_", "_index_put_impl_"}  # These take CPU indices.
_SYNC_OPS = {"_local_scalar_dense", "nonzero", "equal", "masked_select"}
_ALLOCATION_OPS = {
    "empty",
    "empty_like",
    "empty_strided",
    "new_empty",
    "new_empty_strided",
    "_unsafe_view",
}
_OPS_WITHOUT_CPU_SCALARS = {"cat", "stack", "gather", "scatter_add_", "scatter_", "index_select"}


class CudaTensor(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, inner):
        with torch.inference_mode(inner.is_inference()):
            self = cls._make_wrapper_subclass(
                cls, inner.shape, inner.stride(), inner.storage_offset(),
                dtype=inner.dtype, device=CUDA,
            )  # fmt: skip
        self.inner = inner
        return self

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        return FakeCuda.active.__torch_dispatch__(func, types, args, kwargs)

    def tolist(self):
        return self.detach().cpu().tolist()

    def numpy(self, *, force=False):
        if force:
            return self.detach().cpu().numpy()
        raise TypeError("can't convert cuda:0 device type tensor to numpy")

    def __format__(self, spec):
        return format(self.item(), spec) if self.ndim == 0 else repr(self)

    def __repr__(self):
        return f"cuda {self.inner!r}"

    def __deepcopy__(self, memo):
        return self.detach().clone()


class _Generator(torch.Generator):
    def __new__(cls, device="cpu"):
        return super().__new__(cls)

    def __init__(self, device="cpu"):
        self._device = CUDA if torch.device(device).type == "cuda" else CPU

    device = property(lambda self: self._device)


@dataclass
class Counts:
    ops: collections.Counter = field(default_factory=collections.Counter)
    syncs: collections.Counter = field(default_factory=collections.Counter)
    moved: int = 0  # Bytes of operands and results.
    atomics: int = 0
    peak: int = 0  # Bytes above what was live at the start.

    def __str__(self):
        return (
            f"{self.ops.total()} ops, {self.syncs.total()} syncs, "
            f"{self.moved / 1e6:,.0f} MB moved, "
            f"{self.atomics:,} atomic adds, peak +{self.peak / 1e6:,.0f} MB"
        )


@functools.cache
def _load_device_guard():
    """Compile with g++ and load a no-op CUDA device guard, which needs no driver."""
    root = Path(torch.__file__).parent
    library = Path(tempfile.gettempdir(), f"fake_cuda_guard_{torch.__version__}.so")
    if not library.exists():
        source = """#include <c10/core/impl/DeviceGuardImplInterface.h>
        struct Guard : c10::impl::NoOpDeviceGuardImpl<c10::kCUDA> {
          c10::Device getDevice() const override { return {c10::kCUDA, 0}; }
        };
        C10_REGISTER_GUARD_IMPL(CUDA, Guard);"""
        command = f"g++ -std=c++20 -shared -fPIC -xc++ - -I{root}/include -L{root}/lib -lc10 -o"
        subprocess.run([*command.split(), library], input=source, text=True, check=True)
    return ctypes.CDLL(str(library))


def _find_caller():
    frame = sys._getframe()
    while frame and "tempscale_torch" not in frame.f_code.co_filename:
        frame = frame.f_back
    return frame and f"{frame.f_code.co_filename.split('tempscale_torch/')[1]}:{frame.f_lineno}"


def _count_accessed_bytes(tensor):
    return min(tensor.nbytes, tensor.untyped_storage().nbytes())


def _unwrap_tensor(value):
    return value.inner if isinstance(value, CudaTensor) else value


class FakeCuda(TorchDispatchMode):
    active = None

    def __init__(self):
        super().__init__()
        self.counts, self._allocated_bytes, self._baseline_bytes, self._storage_sizes = (
            Counts(),
            0,
            0,
            {},
        )
        self._capturing = False

    def __enter__(self):
        if FakeCuda.active is None:
            FakeCuda.active, self._stack = self, contextlib.ExitStack()
            self._depth = 0
            _load_device_guard()
            torch._C._set_only_lift_cpu_tensors(True)
            torch.__future__.set_overwrite_module_params_on_conversion(True)
            self._stack.callback(torch._C._set_only_lift_cpu_tensors, False)
            self._stack.callback(torch.__future__.set_overwrite_module_params_on_conversion, False)
            self._stack.enter_context(self._patch_triton_interpreter())
            self._stack.enter_context(
                mock.patch.multiple(
                    torch.cuda,
                    _lazy_init=lambda: None,
                    device=contextlib.nullcontext,
                    current_device=lambda: 0,
                    get_device_capability=lambda _: (9, 0),
                    is_current_stream_capturing=lambda: self._capturing,
                )
            )
        self._depth += 1
        return super().__enter__()

    def __exit__(self, *error):
        self._depth -= 1
        if not self._depth:
            FakeCuda.active = None
            self._stack.close()
        return super().__exit__(*error)

    generator = _Generator  # In place of torch.Generator("cuda").

    @contextlib.contextmanager
    def measure(self):
        self.counts, self._baseline_bytes = Counts(), self._allocated_bytes
        yield self.counts
        self.counts = Counts()

    @contextlib.contextmanager
    def capture(self):
        """Raise on a sync, as torch.cuda.graph does. The operations run and cannot be replayed."""
        self._capturing = True
        try:
            yield
        finally:
            self._capturing = False

    def _patch_triton_interpreter(self):
        """Run Triton's interpreter on this device's tensors. A launch counts as one operation."""
        from triton.runtime.interpreter import InterpretedFunction

        def run(kernel, *args, **kwargs):
            tensors = [leaf for leaf in tree_leaves(args) if isinstance(leaf, torch.Tensor)]
            # The body of a custom operator receives only unwrapped tensors.
            assert len({tensor.is_cuda for tensor in tensors}) == 1
            self.counts.ops[kernel.fn.__name__] += 1
            return original_run(kernel, *tree_map(_unwrap_tensor, args), **kwargs)

        original_run = InterpretedFunction.run
        return mock.patch.object(InterpretedFunction, "run", run)

    def _record_sync(self, kind):
        if self._capturing:
            raise RuntimeError(f"{kind} at {_find_caller()} is not permitted during graph capture")
        if kind != "async upload":
            self.counts.syncs[kind, _find_caller()] += 1

    def _release_storage(self, key):
        self._allocated_bytes -= self._storage_sizes.pop(key)

    def _wrap_tensor(self, inner):
        storage = inner.untyped_storage()
        if storage._cdata not in self._storage_sizes:
            self._storage_sizes[storage._cdata] = storage.nbytes()
            self._allocated_bytes += storage.nbytes()
            self.counts.peak = max(self.counts.peak, self._allocated_bytes - self._baseline_bytes)
            weakref.finalize(storage, self._release_storage, storage._cdata)
        return CudaTensor(inner)

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs, name = dict(kwargs or {}), func.overloadpacket.__name__
        leaves = tree_leaves((args, kwargs))
        tensors = [tensor for tensor in leaves if isinstance(tensor, torch.Tensor)]
        device_tensors = [tensor for tensor in tensors if isinstance(tensor, CudaTensor)]
        has_cuda_argument = any(isinstance(d, torch.device) and d.type == "cuda" for d in leaves)
        if not device_tensors and not has_cuda_argument:
            return func(*args, **kwargs)
        composite = torch._C.DispatchKey.CompositeImplicitAutograd
        if torch._C._dispatch_has_kernel_for_dispatch_key(func.name(), composite):
            # Inference mode does not decompose these.
            with self:
                return func._op_dk(composite, *args, **kwargs)

        is_result_on_device = kwargs["device"].type == "cuda" if kwargs.get("device") else True
        if kwargs.get("device"):
            kwargs["device"] = CPU
        host_tensors = [tensor for tensor in tensors if not isinstance(tensor, CudaTensor)]
        if name in ("_to_copy", "copy_"):
            source = args[name == "copy_"]
            is_result_on_device = (
                isinstance(args[0], CudaTensor) if name == "copy_" else is_result_on_device
            )
            is_non_blocking = kwargs.pop("non_blocking", False) or args[2:3] == (True,)
            if isinstance(source, CudaTensor) != is_result_on_device and source.numel():
                self._record_sync(
                    "download"
                    if not is_result_on_device
                    else "async upload"
                    if is_non_blocking
                    else "upload"
                )
        elif name in _INDEXING_OPS and isinstance(args[0], CudaTensor):
            if any(i is not None and i.dtype == torch.bool for i in args[1]):
                self._record_sync("mask index")
            if any(tensor.ndim for tensor in host_tensors):
                self._record_sync("upload")
            if name != "index" and args[2].ndim and not isinstance(args[2], CudaTensor):
                raise RuntimeError(f"{func}: values on the CPU, at {_find_caller()}")
        elif device_tensors and not name.startswith("new_") and not name.endswith("_like"):
            output_tensor = func._schema.is_mutable and kwargs.get("out", args[0])
            if any(
                tensor.ndim or tensor is output_tensor or name in _OPS_WITHOUT_CPU_SCALARS
                for tensor in host_tensors
            ):
                raise RuntimeError(f"{func}: tensors on cuda:0 and cpu, at {_find_caller()}")
        if name in _SYNC_OPS:
            self._record_sync(name.strip("_"))

        wrappers = {id(tensor.inner): tensor for tensor in device_tensors}
        cpu_arguments = tree_map(_unwrap_tensor, (args, kwargs))
        is_normal_view = func.is_view and not args[0].is_inference()
        with torch.inference_mode(False) if is_normal_view else contextlib.nullcontext():
            result = func(*cpu_arguments[0], **cpu_arguments[1])
        if not func.is_view and name not in _ALLOCATION_OPS and name != "_local_scalar_dense":
            self.counts.ops[name] += 1
            operands = [
                tensor
                for tensor in tree_leaves(cpu_arguments[0])
                if isinstance(tensor, torch.Tensor)
            ]
            results = [tensor for tensor in tree_leaves(result) if isinstance(tensor, torch.Tensor)]
            if name in ("gather", "index", "index_select"):
                operands = results
            elif name == "scatter_":
                operands = results = [operands[1]]
            elif name in ("copy_", "fill_", "zero_") or name.startswith("new_"):
                operands = operands[1:]
            self.counts.moved += sum(map(_count_accessed_bytes, operands + results))
            if name == "scatter_add_":
                self.counts.atomics += args[2].numel()

        def wrap_result(tensor):
            if not isinstance(tensor, torch.Tensor) or not is_result_on_device:
                return tensor
            return (
                wrappers[id(tensor)]
                if id(tensor) in wrappers and not func.is_view
                else self._wrap_tensor(tensor)
            )

        return tree_map(wrap_result, result)
