"""Hands a QuantizedTensor to a kernel: its arrays as one argument, and its decoder as one constant."""

import functools
import math
from dataclasses import dataclass
from typing import Any

import triton.language as tl

from lowbit.arrays import cdiv
from lowbit.caches import on_clear
from lowbit.formats import FORMATS, BlockFormat
from lowbit.tensor import QuantizedTensor
from lowbit.triton_kernels.formats import ggml
from lowbit.triton_kernels.formats.bitsandbytes import Tables, read_tables, read_tables_singly
from lowbit.triton_kernels.formats.blocks import Blocks, read_blocks
from lowbit.triton_kernels.formats.staging import read_staged_blocks, read_staged_tables
from lowbit.triton_kernels.runtime.buffer import Buffer
from lowbit.triton_kernels.runtime.plan import Plan


@dataclass(frozen=True)
class BlockDecoder:
    """`zero` is the code of a weight of 0, or None where the decoder gives float codes.

    `partner` is the distance between the two runs of 16 weights that share the most bytes.
    """

    decode: Any
    zero: int | None
    partner: int


BLOCK_DECODERS = {
    "q4_0": BlockDecoder(ggml.decode_q4_0, zero=8, partner=16),
    "q4_1": BlockDecoder(ggml.decode_q4_1, zero=0, partner=16),
    "q5_0": BlockDecoder(ggml.decode_q5_0, zero=16, partner=16),
    "q5_1": BlockDecoder(ggml.decode_q5_1, zero=0, partner=16),
    "q8_0": BlockDecoder(ggml.decode_q8_0, zero=None, partner=16),
    "q2_k": BlockDecoder(ggml.decode_q2_k, zero=0, partner=32),
    "q3_k": BlockDecoder(ggml.decode_q3_k, zero=4, partner=32),
    "q4_k": BlockDecoder(ggml.decode_q4_k, zero=0, partner=32),
    "q5_k": BlockDecoder(ggml.decode_q5_k, zero=0, partner=32),
    "q6_k": BlockDecoder(ggml.decode_q6_k, zero=32, partner=64),
    "iq4_nl": BlockDecoder(ggml.decode_iq4_nl, zero=None, partner=16),
    "iq4_xs": BlockDecoder(ggml.decode_iq4_xs, zero=None, partner=16),
    "mxfp4": BlockDecoder(ggml.decode_mxfp4, zero=None, partner=16),
}


class Decoder:
    """The constant `F` of the kernels. `F.read(w, place, F)` gives a Run.

    With `overhang` a kernel's tiles reach past the end of a row. Places there read the row's last weights again, and
    the kernel must multiply them by zero or leave them out.

    `loads` is how the packed bytes arrive. "plain" leaves that to Triton. "hidden" keeps the loads from its pipeliner,
    which would pass them through shared memory. "staged" reads what `staging.py` has copied, and "ragged" does so from
    a tensor that ends within a piece of 16 bytes.
    """

    small_codes: tl.constexpr
    partner: tl.constexpr
    pitch: tl.constexpr  # the bytes from one staged row to the next
    sub_block_size: tl.constexpr  # this and the rest for a GGML format only, beside the offset of each field
    alignment: tl.constexpr

    def __init__(self, name: str, overhang: bool, singly: bool, loads: str) -> None:
        format, staged = FORMATS[name], loads in ("staged", "ragged")
        constants: dict[str, Any]
        if isinstance(format, BlockFormat):
            row = BLOCK_DECODERS[name]
            self.read, self.decode = read_staged_blocks if staged else read_blocks, row.decode
            block_size, block_bytes = format.block_size, format.block_bytes
            constants = {
                **{field: format.offset(field) for field in format.layout.names or ()},
                "sub_block_size": format.sub_block_size,
                "alignment": math.gcd(block_bytes, 16),
                "small_codes": row.zero is not None,
                "zero": row.zero,
                "partner": row.partner,
            }
        else:
            self.read = read_staged_tables if staged else read_tables_singly if singly else read_tables
            block_size, block_bytes = 32, 4 * format.bits  # the least that share a scale
            constants = {"bits": format.bits, "small_codes": False, "partner": 16}
        span_bytes = 256 // block_size * block_bytes
        most_skew = 16 - math.gcd(block_bytes if overhang else span_bytes, 16)
        span_pieces = cdiv(span_bytes + most_skew, 16)
        constants |= {
            "has_blocks": isinstance(format, BlockFormat),
            "has_minimum": "m" in constants,
            "block_size": block_size,
            "block_bytes": block_bytes,
            "span_bytes": span_bytes,
            "span_pieces": span_pieces,
            "pitch": 16 * (span_pieces | 1),  # an odd count of pieces spreads the rows over the banks
            "overhang": overhang,
            "hidden": loads == "hidden",
            "staged": staged,
            "ragged": loads == "ragged",
        }
        vars(self).update({key: tl.constexpr(value) for key, value in constants.items()})
        self._name = f"{name}_{loads}" + "_overhang" * overhang + "_singly" * singly

    @property
    def cache_key(self) -> str:
        """Triton's disk cache must notice a change in a decoder, which no kernel calls by name."""
        return str([getattr(value, "cache_key", value) for value in vars(self).values()])

    def __repr__(self) -> str:
        return self._name


def decoder(format: str, k: int, tile: int, loads: str = "plain") -> Decoder:
    """For a kernel that covers rows of `k` weights in steps of `tile`, a multiple of SPAN."""
    return _decoder(format, k % tile != 0, k % 16 != 0, loads)


def staged_decoder(w: QuantizedTensor, tile: int) -> Decoder:
    return decoder(w.format, w.shape[-1], tile, "ragged" if w.arrays["data"].nbytes % 16 else "staged")


def packed(plan: Plan, w: QuantizedTensor, k: int) -> Blocks | Tables:
    """`w` as rows of `k` weights."""
    arrays = w.arrays
    if w.format in BLOCK_DECODERS:
        return Blocks(k, _as_words(plan, arrays["data"]))
    plain = (
        k,
        _as_words(plan, arrays["data"]),
        plan.contiguous(arrays["code"]),
        plan.contiguous(arrays["absmax"]),
        _log2(w.block_size),
    )
    if w.nested_block_size is None:
        return Tables(*plain)
    code, absmax = plan.contiguous(arrays["nested_code"]), plan.contiguous(arrays["nested_absmax"])
    return Tables(*plain, code, absmax, arrays["offset"], _log2(w.nested_block_size))


_decoder = functools.cache(Decoder)
on_clear(_decoder.cache_clear)


def _as_words(plan: Plan, array: Buffer) -> Buffer:
    """The array itself when it is whole aligned words, as a model's tensors are. An odd view or size is copied."""
    if array.is_aligned and array.nbytes % 4 == 0 and array.is_contiguous:
        return array
    copy = plan.copy(plan.empty([array.size + -array.size % 4], array.dtype), None)
    plan.copy(copy.view(array.shape), array)
    return copy


def _log2(size: int) -> int:
    return size.bit_length() - 1
