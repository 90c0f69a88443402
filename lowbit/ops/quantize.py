"""Floats as packed weights."""

import math
from numbers import Integral

from lowbit.arrays import FLOATS, cdiv, describe
from lowbit.formats import DEFAULT_TABLE_BLOCK_SIZE, TABLE_BLOCK_SIZES, BlockFormat, TableFormat, find_format
from lowbit.ops.checks import check_array, check_vector
from lowbit.ops.definition import Array, Spec, op
from lowbit.tensor import QuantizedTensor

SEARCHED_FORMATS = ("q2_k", "q3_k", "q4_k", "q5_k", "q6_k", "iq4_nl", "iq4_xs")
KERNEL_FORMATS = ("nf4", "fp4", "int8", "q4_0", "q8_0")  # those that Triton and Metal quantise to


@op
def quantize(
    x: Array,
    format: str,
    *,
    block_size: int | None = None,
    nested: bool = False,
    code: Array | None = None,
    importance: Array | None = None,
) -> QuantizedTensor:
    """Pack `x`. A block that holds a NaN or an Inf, or whose scale overflows, decodes to non-finite values.

    The reference writes every format. The kernels write `nf4`, `fp4`, `int8`, `q4_0` and `q8_0`.

    Args:
        x: The weights. For a GGML format, its last axis is a whole number of blocks.
        format: A name from `lowbit.FORMATS`.
        block_size: For `nf4`, `fp4` and `int8`: a power of two from 32 to 4096, and 64 by default.
        nested: For the same formats: quantise the scales too.
        code: For the same formats: your own table of 16 or 256 finite values, in any order.
        importance: For the K and IQ4 formats: how much each column's squared error counts. A negative or non-finite
            one makes its blocks non-finite.
    """
    check_array("quantize", "x", x, FLOATS)
    found, block_size = format_options("quantize", "x", x, format, block_size, nested, code)
    if importance is not None:
        if found.name not in SEARCHED_FORMATS:
            raise ValueError(f"quantize: {found.name} takes no importance; only {', '.join(SEARCHED_FORMATS)} do.")
        check_vector("quantize", "importance", importance, FLOATS, x.shape[-1], "one weight for each column of x")
    return _packed_specs(tuple(x.shape), found, block_size, nested)


def has_quantize_kernel(format: str) -> None:
    if format not in KERNEL_FORMATS:
        raise ValueError(
            f"quantize: format is {format!r}, but the kernels write only {', '.join(KERNEL_FORMATS)}. "
            "Use lowbit.ref.quantize."
        )


def format_options(
    op: str, name: str, array: Array, format: str, block_size: int | None, nested: bool, code: Array | None
) -> tuple[BlockFormat | TableFormat, int]:
    """Returns the format that `array` is to be packed in, and its block size."""
    found = find_format(format, op)
    if isinstance(found, TableFormat):
        block_size = DEFAULT_TABLE_BLOCK_SIZE if block_size is None else block_size
        if not isinstance(block_size, Integral) or block_size not in TABLE_BLOCK_SIZES:
            raise ValueError(f"{op}: block_size is {block_size!r}, but must be a power of two from 32 to 4096.")
        if code is not None:
            check_vector(op, "code", code, ("float32",), 2**found.bits, f"one value for each code of {found.name}")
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


def _packed_specs(
    shape: tuple[int, ...], format: BlockFormat | TableFormat, block_size: int, nested: bool
) -> QuantizedTensor:
    """The result, with a Spec in place of each array."""
    if isinstance(format, BlockFormat):
        data = Spec((*shape[:-1], shape[-1] // block_size * format.block_bytes), "uint8")
        return QuantizedTensor(format.name, shape, {"data": data}, block_size)
    count = math.prod(shape)
    blocks, group = cdiv(count, block_size), format.nested_block_size(block_size)
    arrays = {
        "data": Spec((cdiv(count * format.bits, 8),), "uint8"),
        "absmax": Spec((blocks,), "uint8" if nested else "float32"),
        "code": Spec((2**format.bits,), "float32"),
    }
    if nested:
        arrays["nested_absmax"] = Spec((cdiv(blocks, group),), "float32")
        arrays["nested_code"], arrays["offset"] = Spec((256,), "float32"), Spec((1,), "float32")
    return QuantizedTensor(format.name, shape, arrays, block_size, group if nested else None)
