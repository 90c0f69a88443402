"""Captures a CUDA graph, or finds out without harm that a function cannot be captured."""

import contextlib
import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

# torch allows one capture at a time, and meanwhile refuses to draw random numbers in any other thread.
CAPTURE_LOCK = threading.RLock()

_streams: dict[torch.device, torch.cuda.Stream] = {}


def capture(function: Callable[[], Tensor], device: torch.device, guarded: bool) -> tuple[Any, Tensor] | None:
    """The graph, and the result that a replay fills. `function` must have run before, so that its kernels are loaded.

    If `guarded`, a function that needs a value on the host gives None. Unguarded, that would break the CUDA context.
    """
    graph = torch.cuda.CUDAGraph()
    # `torch.cuda.graph` would also wait for the GPU, collect garbage and empty the allocator's cache.
    with CAPTURE_LOCK, torch.cuda.stream(_streams.setdefault(device, torch.cuda.Stream(device))):
        graph.capture_begin(capture_error_mode="thread_local")
        try:
            with contextlib.ExitStack() as guards:
                for guard in (_ScalarsOnDevice, _NoHostValues) * guarded:
                    guards.enter_context(guard())
                return graph, function()
        except _NeedsHost:
            return None
        finally:
            graph.capture_end()


class _NeedsHost(BaseException):
    """Not an Exception, so that no model catches it."""


class _ScalarsOnDevice(TorchFunctionMode):
    """`torch.tensor` copies from the host unseen by the dispatcher. transformers makes its masks' constants so."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function in (torch.tensor, torch.as_tensor) and kwargs.get("device") and not isinstance(args[0], Tensor):
            if not isinstance(args[0], bool | int | float):
                raise _NeedsHost
            return torch.full((), *args, **kwargs)
        if function is Tensor.tolist and args[0].is_cuda:
            raise _NeedsHost
        return function(*args, **kwargs)


class _NoHostValues(TorchDispatchMode):
    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, aten = kwargs or {}, torch.ops.aten
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
        places = {tensor.device.type for tensor in tensors if tensor.ndim or function is aten._to_copy.default}
        places |= (
            {torch.device(kwargs["device"]).type}
            if function is aten._to_copy.default and kwargs.get("device")
            else set()
        )
        if function in (aten.index.Tensor, aten.index_put_.default, aten.index_put.default):
            reads_values = any(index is not None and index.dtype == torch.bool for index in args[1])
        else:
            reads_values = not _READING_TAGS.isdisjoint(function.tags) and any(tensor.is_cuda for tensor in tensors)
        if reads_values or len(places) > 1:
            raise _NeedsHost
        return function(*args, **kwargs)


_READING_TAGS = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape, torch.Tag.cudagraph_unsafe}
