"""Makes a case's call on a backend, and checks what the call did to memory."""

import functools
import importlib
import importlib.util
from dataclasses import dataclass
from types import ModuleType
from typing import Any

import numpy as np
import torch

from lowbit.arrays import to_numpy
from lowbit.conformance.case import IN_PLACE, Case, arrays_in, map_arrays
from lowbit.conformance.memory import Placed, place, reserve
from lowbit.conformance.op import Expected, Op
from lowbit.conformance.verdict import Failure
from lowbit.torch_checks import torch_dtype

BACKENDS = ("ref", "triton", "metal")


class BrokenContract(Exception):
    """The call returned, but it misused memory or was not repeatable."""

    def __init__(self, rule: str, detail: str) -> None:
        super().__init__(f"{rule}: {detail}")
        self.failure = Failure(rule, detail)


@dataclass(frozen=True)
class Backend:
    """`how` is for reports: cuda, interpreted, mps, emulated, or JAX's platform. `device` is None for JAX arrays."""

    name: str
    module: ModuleType
    how: str
    device: str | None

    @property
    def on_gpu(self) -> bool:
        return self.how in ("cuda", "mps", "gpu")

    def supports(self, case: Case) -> bool:
        if case.gpu_only and self.how in ("interpreted", "emulated"):
            return False
        if case.op == "quantize" and self.name != "ref":
            return case.format in ("nf4", "fp4", "int8", "q4_0", "q8_0")
        return hasattr(self.module, case.op)

    def call(self, op: Op, case: Case, first_output: Expected) -> Any:
        """The result, on the host. Raises BrokenContract, or whatever the backend raises."""
        result = self._call_once(op, case, first_output)
        if case.repeat or self.on_gpu:
            again = self._call_once(op, case, first_output)
            if [array.tobytes() for array in arrays_in(result)] != [array.tobytes() for array in arrays_in(again)]:
                raise BrokenContract("the same call gives the same bits", "a second call gave another result")
        return result

    def _call_once(self, op: Op, case: Case, first_output: Expected) -> Any:
        function = getattr(self.module, op.name)
        if self.device is None:
            return _call_on_jax(function, case)
        return _call_on_torch(function, op, case, first_output, self.device)


def missing(name: str) -> str | None:
    """Why a backend cannot run here, or None when it can."""
    if name == "triton" and importlib.util.find_spec("triton") is None:
        return "Triton is not installed; it exists for Linux only"
    return None


@functools.cache
def load_backend(name: str) -> Backend:
    if name == "ref":
        import jax

        return Backend(name, importlib.import_module("lowbit.ref"), jax.default_backend(), None)
    module = importlib.import_module(f"lowbit.{name}_kernels")
    if name == "triton":
        how, device = ("cuda", "cuda") if torch.cuda.is_available() else ("interpreted", "cpu")
    else:
        how, device = ("mps", "mps") if torch.backends.mps.is_available() else ("emulated", "cpu")
    return Backend(name, module, how, device)


def _call_on_jax(function: Any, case: Case) -> Any:
    import jax

    # JAX narrows int64 unless told otherwise, which would change the case.
    wide = any(
        array.dtype == np.int64 and (array != array.astype(np.int32)).any() for array in arrays_in(case.arguments)
    )
    with jax.enable_x64(wide):
        return map_arrays(np.asarray, function(**map_arrays(jax.numpy.asarray, case.arguments)))


def _call_on_torch(function: Any, op: Op, case: Case, first_output: Expected, device: str) -> Any:
    inputs: list[tuple[str, Placed]] = []

    def lay_out(name: str, array: np.ndarray) -> torch.Tensor:
        inputs.append((name, place(array, case.layouts.get(name, "contiguous"), device)))
        return inputs[-1][1].tensor

    arguments = {
        name: torch_dtype(value) if isinstance(value, np.dtype) else map_arrays(functools.partial(lay_out, name), value)
        for name, value in case.arguments.items()
    }
    out = None
    if case.out == IN_PLACE:
        out = inputs.pop([name for name, _ in inputs].index(op.in_place or ""))[1]
    elif case.out is not None:
        out = reserve(first_output.value.shape, np.dtype(first_output.dtype), case.out, device)
    before = [placed.buffer.clone() for _, placed in inputs]

    if out is None:
        result = function(**arguments)
    else:
        guards = out.bytes_around()
        result = function(**arguments, out=out.tensor)
        if not torch.equal(out.bytes_around(), guards):
            raise BrokenContract("nothing outside out is written", f"bytes around out ({case.out}) changed")
        if result is not out.tensor:
            raise BrokenContract("the result is out", "the call returned something else")
    for (name, placed), original in zip(inputs, before):
        if not torch.equal(placed.buffer, original):
            raise BrokenContract("inputs are never written", f"{name} or the bytes around it changed")
    return map_arrays(to_numpy, result)
