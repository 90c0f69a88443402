"""A tensor that stays packed."""

import math
import operator
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from lowbit.arrays import AnyArray, cdiv, describe, dtype_name, is_array, is_torch, to_torch
from lowbit.formats import BLOCK_FORMATS, TABLE_BLOCK_SIZES, BlockFormat, TableFormat, find_format

ARRAY_NAMES = ("data", "absmax", "code", "nested_absmax", "nested_code", "offset")


@dataclass(frozen=True, eq=False, repr=False)
class QuantizedTensor:
    """A format, a logical shape, and the packed arrays exactly as a file holds them.

    Make one with `from_ggml`, `from_codes`, `from_bitsandbytes`, a loader or `quantize`: they check that the parts fit.

    Attributes:
        format: A name from `lowbit.FORMATS`.
        shape: The shape of the decoded tensor, row-major.
        arrays: For a GGML format, `data`: uint8 `[*shape[:-1], bytes per row]`. For a bitsandbytes format, the flat
            arrays `data`, `absmax` and `code`, and with nested scales `nested_absmax`, `nested_code` and `offset`.
        block_size: Weights per block.
        nested_block_size: Scales per second-level block, or None when the scales are not nested.
    """

    format: str
    shape: tuple[int, ...]
    arrays: Mapping[str, AnyArray]
    block_size: int
    nested_block_size: int | None = None

    @classmethod
    def from_ggml(cls, data: AnyArray, format: str, shape: Iterable[int]) -> "QuantizedTensor":
        """Wrap GGML block bytes: a uint8 array of any shape that holds the rows one after another."""
        blocks, shape = find_format(format, "from_ggml"), _shape("from_ggml", shape)
        if not isinstance(blocks, BlockFormat):
            raise ValueError(f"from_ggml: format is {format!r}, but must be one of {', '.join(BLOCK_FORMATS)}.")
        if not shape or shape[-1] % blocks.block_size:
            raise ValueError(
                f"from_ggml: shape is {list(shape)}, but a {blocks.name} row must be a whole number of "
                f"{blocks.block_size}-weight blocks."
            )
        packed_shape = (*shape[:-1], shape[-1] // blocks.block_size * blocks.block_bytes)
        data = _part(f"from_ggml ({blocks.name}, shape {list(shape)})", "data", data, "uint8", packed_shape)
        return cls(blocks.name, shape, {"data": data}, blocks.block_size)

    @classmethod
    def from_codes(
        cls,
        data: AnyArray,
        format: str,
        shape: Iterable[int],
        *,
        absmax: AnyArray,
        block_size: int,
        code: AnyArray | None = None,
        nested_absmax: AnyArray | None = None,
        nested_code: AnyArray | None = None,
        nested_block_size: int | None = None,
        offset: AnyArray | None = None,
    ) -> "QuantizedTensor":
        """Wrap the arrays of `nf4`, `fp4` or `int8`. `code` defaults to the format's own table.

        With `nested_absmax`, `absmax` is uint8 and a scale is `nested_code[absmax] * nested_absmax + offset`.
        """
        table, shape = find_format(format, "from_codes"), _shape("from_codes", shape)
        if not isinstance(table, TableFormat):
            raise ValueError(f"from_codes: format is {format!r}, but must be nf4, fp4 or int8. Use from_ggml.")
        context = f"from_codes ({table.name}, shape {list(shape)})"
        if code is None:
            code = to_torch(table.code.copy()).to(data.device) if is_torch(data) else table.code
        count = math.prod(shape)
        blocks = _block_count(context, "block_size", block_size, count)
        nested = any(part is not None for part in (nested_absmax, nested_code, nested_block_size, offset))
        arrays = {
            "data": _part(context, "data", data, "uint8", (cdiv(count * table.bits, 8),)),
            "absmax": _part(context, "absmax", absmax, "uint8" if nested else "float32", (blocks,)),
            "code": _part(context, "code", code, "float32", (2**table.bits,)),
        }
        if nested:
            groups = _block_count(context, "nested_block_size", nested_block_size, blocks)
            arrays["nested_absmax"] = _part(context, "nested_absmax", nested_absmax, "float32", (groups,))
            arrays["nested_code"] = _part(context, "nested_code", nested_code, "float32", (256,))
            arrays["offset"] = _part(context, "offset", offset, "float32", (1,))
        return cls(table.name, shape, arrays, int(block_size), nested_block_size and int(nested_block_size))

    @classmethod
    def from_bitsandbytes(cls, packed: AnyArray, quant_state: Any) -> "QuantizedTensor":
        """Wrap what bitsandbytes' `quantize_4bit` or `quantize_blockwise` returns."""
        import torch

        if not hasattr(quant_state, "absmax"):
            raise TypeError(f"from_bitsandbytes: quant_state is {describe(quant_state)}, but must be a QuantState.")
        if not is_torch(packed):
            raise TypeError(
                f"from_bitsandbytes: packed is of type {type(packed).__name__}, but must be a torch tensor."
            )
        nested: dict[str, Any] = {}
        if quant_state.state2 is not None:
            nested = {
                "nested_absmax": quant_state.state2.absmax,
                "nested_code": quant_state.state2.code.to(packed.device),
                "nested_block_size": quant_state.state2.blocksize,
                "offset": torch.as_tensor(quant_state.offset, dtype=torch.float32, device=packed.device),
            }
        return cls.from_codes(
            # With `quant_storage` the bytes carry a float dtype, and a cast would change them.
            packed.data.reshape(-1).view(torch.uint8),
            quant_state.quant_type or "int8",
            packed.shape if quant_state.shape is None else quant_state.shape,
            absmax=quant_state.absmax,
            block_size=quant_state.blocksize,
            code=quant_state.code.to(packed.device),
            **nested,
        )

    @property
    def nbytes(self) -> int:
        """The packed size."""
        return sum(math.prod(array.shape) * array.dtype.itemsize for array in self.arrays.values())

    def map(self, convert: Callable[[AnyArray], AnyArray]) -> "QuantizedTensor":
        """The same tensor over converted arrays, as in `w.map(jnp.asarray)`. Shapes and dtypes must stay the same."""
        return replace(self, arrays={name: convert(array) for name, array in self.arrays.items()})

    def to(self, device: Any) -> "QuantizedTensor":
        """The same tensor over torch tensors on `device`, as the kernels take it. The bytes are never cast."""
        import torch

        if isinstance(device, torch.dtype):
            raise TypeError(f"to: device is {device}, but must be a device. Use dequantize for values in a dtype.")
        return self.map(lambda array: to_torch(array).to(torch.device(device)))

    def __repr__(self) -> str:
        return f"QuantizedTensor({self.format}, shape {list(self.shape)})"


def _shape(context: str, shape: Iterable[int]) -> tuple[int, ...]:
    try:
        sizes = tuple(map(operator.index, shape))
    except TypeError:
        raise TypeError(f"{context}: shape is {shape!r}, but must be a sequence of integers.") from None
    if any(size < 0 for size in sizes):
        raise ValueError(f"{context}: shape is {list(sizes)}, but no size may be negative.")
    return sizes


def _block_count(context: str, name: str, block_size: int | None, count: int) -> int:
    if not isinstance(block_size, int | np.integer) or block_size not in TABLE_BLOCK_SIZES:
        raise ValueError(f"{context}: {name} is {block_size!r}, but must be a power of two from 32 to 4096.")
    return cdiv(count, int(block_size))


def _part(context: str, name: str, array: AnyArray, dtype: str, shape: tuple[int, ...]) -> AnyArray:
    """`array` in the given shape, once its dtype and size are known to fit."""
    if not is_array(array):
        raise TypeError(f"{context}: {name} is {describe(array)}, but must be a {dtype} array.")
    if dtype_name(array.dtype) != dtype:
        raise TypeError(f"{context}: {name} is {describe(array)}, but must be {dtype}.")
    if math.prod(array.shape) != math.prod(shape):
        raise ValueError(f"{context}: {name} is {describe(array)}, but must have {math.prod(shape)} elements.")
    return array.reshape(shape)
