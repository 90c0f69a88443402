"""A backend is a module of ops: one of ours, or anyone's."""

import contextlib
import functools
import importlib
import importlib.util
import inspect
import re
import zlib
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import jax
import torch

from lowbit.conformance.calls import PlacedCall, call_on_jax, with_guarded_allocations
from lowbit.conformance.case import Case
from lowbit.conformance.ops import OPS
from lowbit.conformance.plugins import import_source
from lowbit.conformance.triton_on_cpu import interpreted_launches
from lowbit.formats import FORMATS
from lowbit.ops.quantize import has_quantize_kernel

BACKENDS = ("ref", "triton", "triton_jax", "metal")
_TRITON = ("triton", "triton_jax")  # the same kernels, on torch tensors and on JAX arrays
_VALID = f"A backend is one of {', '.join(BACKENDS)}, a module's name, or a path to a .py file."


class Unsupported(Exception):
    """Raise this from a kernel, with the reason, to have a case counted as skipped."""


@dataclass(frozen=True)
class Backend:
    """Something with ops as its attributes, and how to call them.

    Attributes:
        how: For reports: cuda, interpreted, mps, emulated, cpu, or JAX's platform.
        device: Where its torch tensors live, or None when it takes other arrays.
        arrays: torch, jax or numpy.
        graphs: Whether its calls can be captured in a CUDA graph.
    """

    name: str
    module: Any
    how: str
    device: str | None
    arrays: str = "torch"
    graphs: bool = True

    @property
    def on_gpu(self) -> bool:
        return self.how in ("cuda", "mps", "gpu")

    @property
    def ops(self) -> tuple[str, ...]:
        return tuple(name for name in OPS if callable(getattr(self.module, name, None)))

    def supports(self, case: Case) -> bool:
        return self.reason_to_skip(case) is None

    def reason_to_skip(self, case: Case) -> str | None:
        if case.op not in self.ops:
            return f"no {case.op} is defined"
        function = getattr(self.module, case.op)
        if case.arguments.get("activations") and "activations" not in inspect.signature(function).parameters:
            return "it has no parameter named activations"
        if case.tiling and self.device is None:
            return "a tiled case needs torch tensors"
        if case.gpu_only and not self.on_gpu and self.name != "ref":
            return "needs a GPU"
        if case.op == "quantize" and self.name in (*_TRITON, "metal") and not has_quantize_kernel(FORMATS[case.format]):
            return "only the reference quantises to this format"
        return None

    def fitted(self, case: Case) -> Case:
        """Without the options that are None and that the kernel has no parameter for."""
        function = getattr(self.module, case.op)
        kept = {name: value for name, value in case.arguments.items() if value is not None or _takes(function, name)}
        return replace(case, arguments=kept)

    def call(self, case: Case, guarded: bool = True) -> Any:
        """The result, on the host. Raises BrokenContract, or whatever the backend raises."""
        function = getattr(self.module, case.op)
        if self.arrays == "jax":
            return call_on_jax(function, case)
        if guarded and self.arrays == "torch":
            function = with_guarded_allocations(function)
        with interpreted_launches() if self.how == self.device == "cpu" else contextlib.nullcontext():
            return PlacedCall(function, case, self.device).checked()

    def choosing_kernels(self, case: Case) -> contextlib.AbstractContextManager[None]:
        """Drawn inputs are small, so most cases get the Triton kernels of a large call or of other cards."""
        drawn = re.match(r"case (\d{1,9})\b", case.label)
        if self.name not in _TRITON or not drawn:
            return contextlib.nullcontext()
        from lowbit.triton_kernels.launch import A100, RTX_4090, overriding

        choices: list[dict[str, Any]] = [{}]
        turn = int(drawn[1]) // OPS[case.op].count  # each round of the op's default cases gets the next choice
        if case.format:
            choices += [
                {"weights": 2**26},
                {"weights": 2**22},
                {"like": A100},
                {"kernel": "few_rows", "like": RTX_4090},
            ]
            turn = zlib.crc32(f"{case.format} {drawn[0]}".encode())
        elif case.op in ("attention", "attention_partial"):
            choices = [{"kernel": "specialised"}, {"like": A100}, {"like": RTX_4090}, {"kernel": "portable"}]
            choices += [{"kernel": "specialised", "sms": sms} for sms in (1, 1, 2, 1)]  # many jobs for each CTA
        return overriding(**choices[turn % len(choices)])

    def device_works(self) -> bool:
        """After an illegal access or a failed assertion, every later CUDA call of the process fails."""
        try:
            (jax.numpy.ones(1) if self.arrays == "jax" else torch.ones(1, device=self.device)).item()
        except RuntimeError:
            return False
        return True


def _takes(function: Callable[..., Any], name: str) -> bool:
    try:
        with contextlib.suppress(ValueError):  # a compiled extension may have no signature
            inspect.signature(function).bind_partial(**{name: None})
    except TypeError:
        return False
    return True


def missing(name: str) -> str | None:
    """Why one of our backends cannot run here, or None when it can."""
    if name in _TRITON and importlib.util.find_spec("triton") is None:
        return "Triton is not installed; it exists for Linux only"
    if name == "metal" and importlib.util.find_spec("ziglang") is None:
        return "ziglang, the emulator's compiler, is not installed"
    return None


@functools.cache
def load_backend(name: str) -> Backend:
    """One of BACKENDS, a module by its name, or a .py file. Raises ValueError with the cause when it cannot be had."""
    if name not in BACKENDS:
        if (module := import_source(name)) is None:
            raise ValueError(f"there is no backend {name!r}. {_VALID}")
        return as_backend(name, module)
    if reason := missing(name):
        raise ValueError(f"the {name} backend cannot run here: {reason}.")
    if name == "ref":
        return Backend(name, importlib.import_module("lowbit.ref"), jax.default_backend(), None, "jax")
    module = importlib.import_module(f"lowbit.{name.removesuffix('_jax')}_kernels")
    if name == "triton_jax":
        return Backend(name, module, "cuda" if jax.default_backend() == "gpu" else "interpreted", None, "jax")
    if name == "triton":
        how, device = ("cuda", "cuda") if torch.cuda.is_available() else ("interpreted", "cpu")
    else:
        how, device = ("mps", "mps") if torch.backends.mps.is_available() else ("emulated", "cpu")
    return Backend(name, module, how, device)


def as_backend(name: str, module: Any) -> Backend:
    """Reads the optional ARRAYS, DEVICE and CUDA_GRAPHS of someone's module."""
    arrays = getattr(module, "ARRAYS", "torch")
    if arrays == "torch":
        usable = ["cuda"] * torch.cuda.is_available() + ["mps"] * torch.backends.mps.is_available() + ["cpu"]
        device = str(getattr(module, "DEVICE", usable[0]))
        if device not in usable:
            raise ValueError(f"{name}: DEVICE is {device!r}, but on this machine it must be {' or '.join(usable)}.")
        backend = Backend(name, module, device, device, graphs=bool(getattr(module, "CUDA_GRAPHS", True)))
    elif arrays in ("jax", "numpy"):
        backend = Backend(name, module, jax.default_backend() if arrays == "jax" else "cpu", None, arrays)
    else:
        raise ValueError(f"{name}: ARRAYS is {arrays!r}, but must be 'torch', 'jax' or 'numpy'.")
    if not backend.ops:
        raise ValueError(f"{name} defines none of the ops {', '.join(OPS)}. {_VALID}")
    return backend
