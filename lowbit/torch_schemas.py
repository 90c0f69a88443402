"""Each op as torch's dispatcher sees it: flat arguments, and the shapes of its results.

In each class, `call` has the public signature and calls the registered op, `run` takes that op's arguments and calls
a backend's kernel, and `fake` gives empty results for tracing.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor

from lowbit import checks
from lowbit.formats import DEFAULT_TABLE_BLOCK_SIZE, BlockFormat, find_format
from lowbit.tensor import ARRAY_NAMES, QuantizedTensor
from lowbit.torch_checks import torch_dtype

Function = Callable[..., Any]

WEIGHTS = (
    "Tensor data, Tensor? absmax, Tensor? code, Tensor? nested_absmax, Tensor? nested_code, Tensor? offset, "
    "str format, SymInt[] shape, SymInt block_size, SymInt? nested_block_size"
)
_ATTENTION = (
    "(Tensor q, Tensor k, Tensor v, Tensor? first, SymInt? first_number, Tensor? last, SymInt? last_number, "
    "float? scale, float? soft_cap)"
)


def flatten(w: QuantizedTensor) -> tuple[Any, ...]:
    """`w` as the arguments in WEIGHTS."""
    return *(w.arrays.get(name) for name in ARRAY_NAMES), w.format, w.shape, w.block_size, w.nested_block_size


def unflatten(w: Sequence[Any]) -> QuantizedTensor:
    *arrays, format, shape, block_size, nested_block_size = w
    named = {name: array for name, array in zip(ARRAY_NAMES, arrays) if array is not None}
    return QuantizedTensor(format, tuple(shape), named, block_size, nested_block_size)


class Schema:
    signature: ClassVar[str]
    call: ClassVar[Function]
    run: ClassVar[Function]
    fake: ClassVar[Function]


class Dequantize(Schema):
    signature = f"(ScalarType out_dtype, Tensor? rows, {WEIGHTS}) -> Tensor"

    @staticmethod
    def call(op: Function, w: QuantizedTensor, out_dtype: Any = torch.float32, *, rows: Tensor | None = None) -> Tensor:
        return op(_dtype(out_dtype), rows, *flatten(w))

    @staticmethod
    def run(kernel: Function, out_dtype: torch.dtype, rows: Tensor | None, *w: Any) -> Tensor:
        return kernel(unflatten(w), out_dtype, rows=rows)

    @staticmethod
    def fake(out_dtype: torch.dtype, rows: Tensor | None, *w: Any) -> Tensor:
        return w[0].new_empty(checks.dequantize(unflatten(w), out_dtype, rows), dtype=out_dtype)


class Quantize(Schema):
    signature = "(Tensor x, str format, int? block_size, bool nested, Tensor? code, Tensor? importance) -> Tensor[]"

    @staticmethod
    def call(
        op: Function,
        x: Tensor,
        format: str,
        *,
        block_size: int | None = None,
        nested: bool = False,
        code: Tensor | None = None,
        importance: Tensor | None = None,
    ) -> QuantizedTensor:
        # Packed weights are constants. Were their scales tied to x, no layer made from a Parameter could be trained.
        arrays = op(x.detach(), format, block_size, bool(nested), None if code is None else code.detach(), importance)
        found, named = find_format(format, "quantize"), dict(zip(ARRAY_NAMES, arrays))
        if isinstance(found, BlockFormat):
            return QuantizedTensor(found.name, tuple(x.shape), named, found.block_size)
        size = int(block_size or DEFAULT_TABLE_BLOCK_SIZE)
        nested_size = found.nested_block_size(size) if nested else None
        return QuantizedTensor(found.name, tuple(x.shape), named, size, nested_size)

    @staticmethod
    def run(kernel: Function, x: Tensor, format: str, *options: Any) -> list[Tensor]:
        w = kernel(x, format, **dict(zip(("block_size", "nested", "code", "importance"), options)))
        return [w.arrays[name] for name in ARRAY_NAMES if name in w.arrays]

    @staticmethod
    def fake(x: Tensor, format: str, block_size: int | None, nested: bool, *tables: Tensor | None) -> list[Tensor]:
        found, size = checks.quantize(x, format, block_size, nested, *tables)
        if isinstance(found, BlockFormat):
            return [x.new_empty(*x.shape[:-1], x.shape[-1] // size * found.block_bytes, dtype=torch.uint8)]
        count = math.prod(x.shape)
        blocks, group = (count + size - 1) // size, found.nested_block_size(size)
        lengths = [(count * found.bits + 7) // 8, blocks, 2**found.bits, (blocks + group - 1) // group, 256, 1]
        dtypes = [torch.uint8] * 2 + [torch.float32] * 4 if nested else [torch.uint8, torch.float32, torch.float32]
        return [x.new_empty(length, dtype=dtype) for length, dtype in zip(lengths, dtypes)]


class Linear(Schema):
    signature = f"(Tensor x, Tensor? bias, {WEIGHTS}) -> Tensor"

    @staticmethod
    def call(
        op: Function, x: Tensor, w: QuantizedTensor, bias: Tensor | None = None, *, out: Tensor | None = None
    ) -> Tensor:
        return _fill("linear", out, op(x, bias, *flatten(w)))

    @staticmethod
    def run(kernel: Function, x: Tensor, bias: Tensor | None, *w: Any) -> Tensor:
        return kernel(x, unflatten(w), bias)

    @staticmethod
    def fake(x: Tensor, bias: Tensor | None, *w: Any) -> Tensor:
        return x.new_empty(checks.linear(x, unflatten(w), bias))


class LinearBackward(Schema):
    """An op of its own, so that a compiler never sees the decoded weights and cannot choose to keep them."""

    signature = f"(Tensor x, {WEIGHTS}) -> Tensor"

    @staticmethod
    def run(kernel: Function, x: Tensor, *w: Any) -> Tensor:
        return kernel(x, unflatten(w))

    @staticmethod
    def fake(x: Tensor, *w: Any) -> Tensor:
        return x.new_empty(*x.shape[:-1], unflatten(w).shape[1])


class ExpertLinear(Schema):
    signature = f"(Tensor x, Tensor experts, {WEIGHTS}) -> Tensor"

    @staticmethod
    def call(op: Function, x: Tensor, w: QuantizedTensor, experts: Tensor) -> Tensor:
        return op(x, experts, *flatten(w))

    @staticmethod
    def run(kernel: Function, x: Tensor, experts: Tensor, *w: Any) -> Tensor:
        return kernel(x, unflatten(w), experts)

    @staticmethod
    def fake(x: Tensor, experts: Tensor, *w: Any) -> Tensor:
        return x.new_empty(checks.expert_linear(x, unflatten(w), experts))


class TailRope(Schema):
    signature = "(Tensor x, Tensor positions, Tensor frequencies, bool inverse, ScalarType? out_dtype) -> Tensor"

    @staticmethod
    def call(
        op: Function, x: Tensor, positions: Tensor, frequencies: Tensor, *, inverse: bool = False, out_dtype: Any = None
    ) -> Tensor:
        return op(x, positions, frequencies, bool(inverse), _dtype(out_dtype))

    @staticmethod
    def run(kernel: Function, *arguments: Any) -> Tensor:
        return _with_keywords(kernel, arguments, "inverse", "out_dtype")

    @staticmethod
    def fake(x: Tensor, *arguments: Any) -> Tensor:
        return x.new_empty(x.shape, dtype=arguments[-1])


class RmsnormRope(Schema):
    signature = (
        "(Tensor x, Tensor? weight, Tensor positions, Tensor frequencies, float eps, float weight_offset, float scale, "
        "ScalarType? out_dtype) -> Tensor"
    )

    @staticmethod
    def call(
        op: Function,
        x: Tensor,
        weight: Tensor | None,
        positions: Tensor,
        frequencies: Tensor,
        *,
        eps: float = 1e-6,
        weight_offset: float = 0.0,
        scale: float = 1.0,
        out_dtype: Any = None,
    ) -> Tensor:
        return op(x, weight, positions, frequencies, eps, weight_offset, scale, _dtype(out_dtype))

    @staticmethod
    def run(kernel: Function, *arguments: Any) -> Tensor:
        return _with_keywords(kernel, arguments, "eps", "weight_offset", "scale", "out_dtype")

    fake = TailRope.fake


class SoftmaxTopk(Schema):
    signature = "(Tensor logits, int k, str ties, bool renormalize) -> (Tensor, Tensor)"

    @staticmethod
    def call(op: Function, logits: Tensor, k: int, *, ties: str = "last", renormalize: bool = True) -> Any:
        return op(logits, k, ties, bool(renormalize))

    @staticmethod
    def run(kernel: Function, *arguments: Any) -> Any:
        return _with_keywords(kernel, arguments, "ties", "renormalize")

    @staticmethod
    def fake(logits: Tensor, k: int, ties: str, renormalize: bool) -> tuple[Tensor, ...]:
        checks.softmax_topk(logits, k, ties)
        return tuple(logits.new_empty(*logits.shape[:-1], k, dtype=dtype) for dtype in (torch.float32, torch.int32))


class SoftmaxTopkDense(Schema):
    signature = "(Tensor logits, int k, str ties, bool renormalize) -> Tensor"

    @staticmethod
    def call(
        op: Function, logits: Tensor, k: int, *, ties: str = "last", renormalize: bool = True, out: Tensor | None = None
    ) -> Tensor:
        return _fill("softmax_topk_dense", out, op(logits, k, ties, bool(renormalize)))

    run = SoftmaxTopk.run

    @staticmethod
    def fake(logits: Tensor, *options: Any) -> Tensor:
        return logits.new_empty(logits.shape)


class Attention(Schema):
    signature = f"{_ATTENTION} -> Tensor"

    @staticmethod
    def call(
        op: Function,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        *,
        first: Tensor | int | None = None,
        last: Tensor | int | None = None,
        scale: float | None = None,
        soft_cap: float | None = None,
    ) -> Any:
        return op(q, k, v, *_tensor_or_number(first), *_tensor_or_number(last), scale, soft_cap)

    @staticmethod
    def run(kernel: Function, q: Tensor, k: Tensor, v: Tensor, *options: Any) -> Any:
        first, first_number, last, last_number, scale, soft_cap = options
        first, last = first_number if first is None else first, last_number if last is None else last
        return kernel(q, k, v, first=first, last=last, scale=scale, soft_cap=soft_cap)

    @staticmethod
    def fake(q: Tensor, k: Tensor, v: Tensor, *options: Any) -> Any:
        return q.new_empty(*q.shape[:-1], v.shape[-1])


class AttentionPartial(Attention):
    signature = f"{_ATTENTION} -> (Tensor, Tensor, Tensor)"

    @staticmethod
    def fake(q: Tensor, k: Tensor, v: Tensor, *options: Any) -> Any:
        return tuple(q.new_empty((*q.shape[:-1], *tail), dtype=torch.float32) for tail in (v.shape[-1:], (), ()))


class MergeAttention(Schema):
    """Each argument is one field of the partials, stacked."""

    signature = "(Tensor outs, Tensor max_logits, Tensor exp_sums) -> (Tensor, Tensor, Tensor)"

    @staticmethod
    def call(op: Function, partials: Sequence[Sequence[Tensor]]) -> tuple[Tensor, ...]:
        return op(*(torch.stack(field) for field in zip(*partials)))

    @staticmethod
    def run(kernel: Function, *stacks: Tensor) -> tuple[Tensor, ...]:
        return kernel(list(zip(*stacks)))

    @staticmethod
    def fake(*stacks: Tensor) -> tuple[Tensor, ...]:
        return tuple(stack.new_empty(stack.shape[1:]) for stack in stacks)


SCHEMAS: dict[str, type[Schema]] = {
    "dequantize": Dequantize,
    "quantize": Quantize,
    "linear": Linear,
    "linear_backward": LinearBackward,
    "expert_linear": ExpertLinear,
    "tail_rope": TailRope,
    "rmsnorm_rope": RmsnormRope,
    "softmax_topk": SoftmaxTopk,
    "softmax_topk_dense": SoftmaxTopkDense,
    "attention": Attention,
    "attention_partial": AttentionPartial,
    "merge_attention": MergeAttention,
}


def _dtype(dtype: Any) -> torch.dtype | None:
    return dtype if dtype is None or isinstance(dtype, torch.dtype) else torch_dtype(dtype)


def _tensor_or_number(end: Tensor | int | None) -> tuple[Tensor | None, int | None]:
    return (end, None) if isinstance(end, Tensor) else (None, end)


def _with_keywords(kernel: Function, arguments: Sequence[Any], *names: str) -> Any:
    """Passes the last arguments under `names`."""
    return kernel(*arguments[: -len(names)], **dict(zip(names, arguments[-len(names) :])))


def _fill(op: str, out: Tensor | None, result: Tensor) -> Tensor:
    """The registered ops are functional, so that autograd and the compilers need no rules for `out`."""
    if out is None:
        return result
    if out.shape != result.shape or out.dtype != result.dtype:
        raise ValueError(f"{op}: out must have the result's shape and dtype.")
    return out.copy_(result)
