"""Each op's argument checks, once for all backends. They read shapes and dtypes, never values."""

import math
from collections.abc import Sequence
from numbers import Integral, Real
from typing import Any

from lowbit.arrays import FLOATS, AnyArray, describe, dtype_name, is_array
from lowbit.formats import DEFAULT_TABLE_BLOCK_SIZE, TABLE_BLOCK_SIZES, BlockFormat, TableFormat, find_format
from lowbit.tensor import QuantizedTensor

INTEGERS = ("int32", "int64", "uint32", "int16", "uint16", "int8", "uint8")
POSITIONS = ("int32", "int64", "uint32")
MAX_EXPERTS = 1024
MAX_HEAD_SIZE = 512
MAX_LENGTH = 2**30  # kernels count a sequence's rows and keys in 32 bits
MAX_NUMBER = 1e30  # for a scale or a cap, which must stay clear of float32's ends when multiplied or divided by
SEARCHED_FORMATS = ("q2_k", "q3_k", "q4_k", "q5_k", "q6_k", "iq4_nl", "iq4_xs")
KERNEL_FORMATS = ("nf4", "fp4", "int8", "q4_0", "q8_0")  # those that Triton and Metal quantise to

Shape = tuple[int, ...]


def dequantize(w: QuantizedTensor, out_dtype: Any, rows: AnyArray | None) -> Shape:
    """Returns the result's shape."""
    _float_dtype("dequantize", out_dtype)
    if rows is None:
        _weights("dequantize", w)
        return w.shape
    _weights("dequantize", w, "n k")
    _array("dequantize", "rows", rows, INTEGERS)
    return (*rows.shape, w.shape[1])


def quantize(
    x: AnyArray, format: str, block_size: int | None, nested: bool, code: AnyArray | None, importance: AnyArray | None
) -> tuple[BlockFormat | TableFormat, int]:
    """Returns the format and its block size."""
    _array("quantize", "x", x, FLOATS)
    found, block_size = format_options("quantize", "x", x, format, block_size, nested, code)
    if importance is not None:
        if found.name not in SEARCHED_FORMATS:
            raise ValueError(f"quantize: {found.name} takes no importance; only {', '.join(SEARCHED_FORMATS)} do.")
        _vector("quantize", "importance", importance, FLOATS, x.shape[-1], "one weight for each column of x")
    return found, block_size


def has_quantize_kernel(format: str) -> None:
    if format not in KERNEL_FORMATS:
        raise ValueError(
            f"quantize: format is {format!r}, but the kernels write only {', '.join(KERNEL_FORMATS)}. "
            "Use lowbit.ref.quantize."
        )


def unpack(w: QuantizedTensor) -> None:
    _weights("unpack", w)


def format_options(
    op: str, name: str, array: AnyArray, format: str, block_size: int | None, nested: bool, code: AnyArray | None
) -> tuple[BlockFormat | TableFormat, int]:
    """Returns the format that `array` is to be packed in, and its block size."""
    found = find_format(format, op)
    if isinstance(found, TableFormat):
        block_size = DEFAULT_TABLE_BLOCK_SIZE if block_size is None else block_size
        if not isinstance(block_size, Integral) or block_size not in TABLE_BLOCK_SIZES:
            raise ValueError(f"{op}: block_size is {block_size!r}, but must be a power of two from 32 to 4096.")
        if code is not None:
            _vector(op, "code", code, ("float32",), 2**found.bits, f"one value for each code of {found.name}")
        return found, int(block_size)
    for option, given in (("block_size", block_size is not None), ("nested", nested), ("code", code is not None)):
        if given:
            raise ValueError(f"{op}: {found.name} takes no {option}; only nf4, fp4 and int8 do.")
    if not array.shape or array.shape[-1] % found.block_size:
        raise ValueError(
            f"{op}: {name} is {describe(array)}, but a {found.name} row must be a whole number of "
            f"{found.block_size}-weight blocks."
        )
    return found, found.block_size


def linear(x: AnyArray, w: QuantizedTensor, bias: AnyArray | None, out: AnyArray | None = None) -> Shape:
    """Returns the result's shape."""
    _array("linear", "x", x, FLOATS)
    _weights("linear", w, "out_features in_features")
    _features("linear", x, w, "[out_features, in_features]")
    if bias is not None:
        _vector("linear", "bias", bias, FLOATS, w.shape[0], "one value for each row of w")
    shape = (*x.shape[:-1], w.shape[0])
    _out("linear", out, shape, x.dtype)
    return shape


def expert_linear(x: AnyArray, w: QuantizedTensor, experts: AnyArray) -> Shape:
    """Returns the result's shape."""
    _array("expert_linear", "x", x, FLOATS)
    _weights("expert_linear", w, "n_experts out_features in_features")
    _array("expert_linear", "experts", experts, INTEGERS, "tokens top_k")
    tokens, top_k = experts.shape
    if tuple(x.shape[:-1]) not in ((tokens,), (tokens, top_k)):
        raise ValueError(
            f"expert_linear: x is {describe(x)}, but with experts {describe(experts)} it must be "
            f"[{tokens}, k] or [{tokens}, {top_k}, k]."
        )
    _features("expert_linear", x, w, "[n_experts, out_features, in_features]")
    return tokens, top_k, w.shape[1]


def tail_rope(x: AnyArray, positions: AnyArray, frequencies: AnyArray, out_dtype: Any) -> None:
    _rope("tail_rope", x, positions, frequencies, out_dtype)


def rmsnorm_rope(
    x: AnyArray,
    weight: AnyArray | None,
    positions: AnyArray,
    frequencies: AnyArray,
    eps: float,
    weight_offset: float,
    scale: float,
    out_dtype: Any,
) -> None:
    _rope("rmsnorm_rope", x, positions, frequencies, out_dtype)
    if weight is not None:
        _vector("rmsnorm_rope", "weight", weight, FLOATS, x.shape[3], "one value for each channel of a head")
    _number("rmsnorm_rope", "eps", eps, least=0)
    _number("rmsnorm_rope", "weight_offset", weight_offset)
    _number("rmsnorm_rope", "scale", scale)


def softmax_topk(logits: AnyArray, k: int, ties: str) -> None:
    _router("softmax_topk", logits, k, ties)


def softmax_topk_dense(logits: AnyArray, k: int, ties: str, out: AnyArray | None = None) -> None:
    _router("softmax_topk_dense", logits, k, ties)
    _out("softmax_topk_dense", out, tuple(logits.shape), logits.dtype)


def attention(
    q: AnyArray, k: AnyArray, v: AnyArray, first: Any, last: Any, scale: float | None, soft_cap: float | None
) -> None:
    _attention("attention", q, k, v, first, last, scale, soft_cap)


def attention_partial(
    q: AnyArray, k: AnyArray, v: AnyArray, first: Any, last: Any, scale: float | None, soft_cap: float | None
) -> None:
    if last is None:
        raise TypeError(
            "attention_partial: last is None, but must be an integer or an integer array. "
            "A causal default would be wrong on a tile of a cache."
        )
    _attention("attention_partial", q, k, v, first, last, scale, soft_cap)


def merge_attention(partials: Sequence[Sequence[AnyArray]]) -> None:
    op = "merge_attention"
    if not isinstance(partials, Sequence):
        raise TypeError(f"{op}: partials is {describe(partials)}, but must be a list or a tuple.")
    if not partials:
        raise ValueError(f"{op}: partials is empty, but must hold at least one (out, max_logit, exp_sum).")
    for i, partial in enumerate(partials):
        if not isinstance(partial, Sequence) or len(partial) != 3:
            raise TypeError(f"{op}: partials[{i}] must be the (out, max_logit, exp_sum) that attention_partial gives.")
        _array(op, f"out of partials[{i}]", partial[0], ("float32",), "batch q_len heads v_dim")
        shape = tuple(partials[0][0].shape)
        for name, array, expected in zip(("out", "max_logit", "exp_sum"), partial, (shape, shape[:3], shape[:3])):
            _array(op, f"{name} of partials[{i}]", array, ("float32",))
            if tuple(array.shape) != expected:
                raise ValueError(f"{op}: {name} of partials[{i}] is {describe(array)}, but must be {list(expected)}.")


def _rope(op: str, x: AnyArray, positions: AnyArray, frequencies: AnyArray, out_dtype: Any) -> None:
    _array(op, "x", x, FLOATS, "batch seq heads dim")
    _array(op, "positions", positions, POSITIONS)
    batch, seq, _, dim = x.shape
    _broadcasts(op, "positions", positions, (batch, seq), "batch, seq")
    _array(op, "frequencies", frequencies, ("float32",), "pairs")
    if 2 * frequencies.shape[0] > dim:
        raise ValueError(
            f"{op}: {frequencies.shape[0]} frequencies rotate {2 * frequencies.shape[0]} channels, "
            f"but a head of x has {dim} (shape {list(x.shape)})."
        )
    if out_dtype is not None:
        _float_dtype(op, out_dtype)


def _router(op: str, logits: AnyArray, k: int, ties: str) -> None:
    _array(op, "logits", logits, FLOATS)
    if not logits.shape or not 1 <= logits.shape[-1] <= MAX_EXPERTS:
        raise ValueError(f"{op}: logits is {describe(logits)}, but its last axis must be 1 to {MAX_EXPERTS} experts.")
    if not _is_integer(k):
        raise TypeError(f"{op}: k is {k!r}, but must be an integer.")
    if not 1 <= k <= logits.shape[-1]:
        raise ValueError(f"{op}: k is {k}, but must be from 1 to the number of experts, {logits.shape[-1]}.")
    if not isinstance(ties, str) or ties not in ("first", "last"):
        raise ValueError(f"{op}: ties is {ties!r}, but must be 'first' or 'last'.")


def _attention(
    op: str, q: AnyArray, k: AnyArray, v: AnyArray, first: Any, last: Any, scale: float | None, soft_cap: float | None
) -> None:
    _array(op, "q", q, FLOATS, "batch q_len heads dim")
    _array(op, "k", k, FLOATS, "batch kv_len kv_heads dim")
    _array(op, "v", v, FLOATS, "batch kv_len kv_heads v_dim")
    batch, q_len, heads, dim = q.shape
    key_batch, kv_len, kv_heads, key_dim = k.shape
    if k.dtype != v.dtype:
        raise TypeError(f"{op}: k is {describe(k)} and v is {describe(v)}, but they must share a dtype.")
    if (key_batch, key_dim) != (batch, dim):
        raise ValueError(f"{op}: k is {describe(k)}, but its batch and dim must be those of q, {describe(q)}.")
    *value_axes, v_dim = v.shape
    if value_axes != [batch, kv_len, kv_heads]:
        raise ValueError(f"{op}: v is {describe(v)}, but its first three axes must be those of k, {describe(k)}.")
    if heads and (not kv_heads or heads % kv_heads):
        raise ValueError(
            f"{op}: q has {heads} heads, but that must be a multiple of k's {kv_heads}. "
            "The layout is [batch, seq, heads, dim]."
        )
    if not 1 <= dim <= MAX_HEAD_SIZE or v_dim > MAX_HEAD_SIZE:
        raise ValueError(f"{op}: dim is {dim} and v_dim is {v_dim}, but head sizes go from 1 to {MAX_HEAD_SIZE}.")
    if max(q_len * heads, kv_len) > MAX_LENGTH:
        raise ValueError(f"{op}: q is {describe(q)} and k is {describe(k)}, but q_len · heads and kv_len end at 2^30.")
    for name, bound in (("first", first), ("last", last)):
        if bound is not None and not _is_integer(bound):
            if not is_array(bound):
                raise TypeError(f"{op}: {name} is {describe(bound)}, but must be an integer or an integer array.")
            _array(op, name, bound, INTEGERS)
            _broadcasts(op, name, bound, (batch, q_len), "batch, q_len")
    if scale is not None:
        _number(op, "scale", scale)
    if soft_cap is not None:
        _number(op, "soft_cap", soft_cap, least=0)
        if 0 < float(soft_cap) < 1 / MAX_NUMBER:
            raise ValueError(f"{op}: soft_cap is {soft_cap}, but must be 0 or at least {1 / MAX_NUMBER:g}.")


def _array(op: str, name: str, value: Any, dtypes: tuple[str, ...], axes: str | None = None) -> None:
    if not is_array(value):
        raise TypeError(f"{op}: {name} is {describe(value)}, but must be an array of {_one_of(dtypes)}.")
    if dtype_name(value.dtype) not in dtypes:
        raise TypeError(f"{op}: {name} is {describe(value)}, but must be {_one_of(dtypes)}.")
    if axes is not None and len(value.shape) != axes.count(" ") + 1:
        raise ValueError(f"{op}: {name} is {describe(value)}, but must be [{', '.join(axes.split())}].")


def _vector(op: str, name: str, value: Any, dtypes: tuple[str, ...], length: int, meaning: str) -> None:
    _array(op, name, value, dtypes)
    if value.shape != (length,):
        raise ValueError(f"{op}: {name} is {describe(value)}, but must be [{length}]: {meaning}.")


def _weights(op: str, w: Any, axes: str | None = None) -> None:
    if not isinstance(w, QuantizedTensor):
        what = f"a dense {describe(w)}" if is_array(w) else describe(w)
        raise TypeError(f"{op}: w is {what}, but must be a QuantizedTensor.")
    if axes is not None and len(w.shape) != axes.count(" ") + 1:
        raise ValueError(f"{op}: w has shape {list(w.shape)} ({w.format}), but must be [{', '.join(axes.split())}].")


def _features(op: str, x: AnyArray, w: QuantizedTensor, layout: str) -> None:
    if not x.shape or x.shape[-1] != w.shape[-1]:
        raise ValueError(
            f"{op}: x has {x.shape[-1] if x.shape else 'no'} features (shape {list(x.shape)}), "
            f"but w takes {w.shape[-1]} ({w.format}, shape {list(w.shape)}). Weights are {layout}."
        )


def _out(op: str, out: AnyArray | None, shape: Shape, dtype: Any) -> None:
    if out is not None:
        _array(op, "out", out, (dtype_name(dtype),))
        if out.shape != shape:
            raise ValueError(f"{op}: out is {describe(out)}, but the result has shape {list(shape)}.")


def _broadcasts(op: str, name: str, value: AnyArray, shape: tuple[int, int], axes: str) -> None:
    padded = (1, 1, *value.shape)
    if len(padded) > 4 or padded[-2] not in (1, shape[0]) or padded[-1] not in (1, shape[1]):
        raise ValueError(f"{op}: {name} is {describe(value)}, but must broadcast to [{axes}] = {list(shape)}.")


def _float_dtype(op: str, dtype: Any) -> None:
    if dtype_name(dtype) not in FLOATS:
        raise TypeError(f"{op}: out_dtype is {dtype_name(dtype)}, but must be {_one_of(FLOATS)}.")


def _number(op: str, name: str, value: Any, least: float = -math.inf) -> None:
    if not isinstance(value, (float, int, Real)) or isinstance(value, bool):
        raise TypeError(f"{op}: {name} is {describe(value)}, but must be a Python number.")
    number = value if isinstance(value, int) else float(value)  # a huge int would overflow a float
    if not -math.inf < number < math.inf or number < least:
        limit = f" and at least {least}" if math.isfinite(least) else ""
        raise ValueError(f"{op}: {name} is {value}, but must be finite{limit}.")
    if abs(number) > MAX_NUMBER:
        raise ValueError(f"{op}: {name} is {value}, but its magnitude must be at most {MAX_NUMBER}.")


def _is_integer(value: Any) -> bool:
    return isinstance(value, (int, Integral)) and not isinstance(value, bool)


def _one_of(names: Sequence[str]) -> str:
    return names[0] if len(names) == 1 else f"{', '.join(names[:-1])} or {names[-1]}"
