"""The formats of ggml and bitsandbytes."""

import functools
from typing import Any

from lowbit.formats import codebooks, oracles
from lowbit.formats.declaration import BlockFormat
from lowbit.formats.nodes import Absmax, Bits, Float, Int, Table
from lowbit.formats.registry import FORMATS, register_format


def _ggml(name: str, type_id: int, block_size: int, fields: dict[str, int], **parts: Any) -> None:
    register_format(BlockFormat(name, block_size, fields, **parts, type_id=type_id, oracle=oracles.gguf_package))


def _bitsandbytes(name: str, codebook: Any, codes: Bits, scale: Absmax) -> None:
    values = Table(codebook, codes, per_tensor=True)
    declare = functools.partial(BlockFormat, rule="nearest_entry", oracle=oracles.bitsandbytes_formula)
    register_format(declare(name, 16, {"qs": 2 * codes.width}, values=values, scale=scale))


def _planes(field: str, width: int, span: int, count: int) -> Bits:
    """ggml's order: the lowest `width` bits of `span` bytes, then their next bits, and so on; then the next bytes."""
    return Bits(field, width, (span, 8), (8 // width, width), (count * width // (8 * span), 8 * span))


# Fields have ggml's names. d scales the codes, and m is or scales the minimum. qs and qh are the low and high bits of
# the codes. s holds the sub-blocks' scales, or sl and sh their low and high bits. e is an exponent.
D, M, ADDED_M = Float("d"), Float("m"), Float("m", negated=True)
NIBBLES, FIFTH_BITS = _planes("qs", 4, 16, 32), Bits("qh", 1)
TWO_BIT_PLANES, K_NIBBLES, K_HIGH_BITS = _planes("qs", 2, 32, 256), _planes("qs", 4, 32, 256), _planes("qh", 1, 32, 256)

# Eight 6-bit scales and minima in 12 bytes. The last four of each keep their top two bits above the first four.
SIX_BIT_FACTORS = {
    "scale": D,
    "sub_scale": Int(Bits("s", 4, (4, 8), (2, 64)), Bits("s", 2, (4, 8), (2, 2), at=4)),
    "minimum": M,
    "sub_minimum": Int(Bits("s", 4, (4, 8), (2, 36), at=32), Bits("s", 2, (4, 8), (2, 2), at=36)),
}

# fmt: off
_ggml("q4_0", 2, 32, {"d": 2, "qs": 16},
      values=Int(NIBBLES, zero=8), scale=D, rule="peak_to_lowest_code")
_ggml("q4_1", 3, 32, {"d": 2, "m": 2, "qs": 16},
      values=Int(NIBBLES), scale=D, minimum=ADDED_M, rule="range_to_all_codes")
_ggml("q5_0", 6, 32, {"d": 2, "qh": 4, "qs": 16},
      values=Int(NIBBLES, FIFTH_BITS, zero=16), scale=D, rule="peak_to_lowest_code")
_ggml("q5_1", 7, 32, {"d": 2, "m": 2, "qh": 4, "qs": 16},
      values=Int(NIBBLES, FIFTH_BITS), scale=D, minimum=ADDED_M, rule="range_to_all_codes")
_ggml("q8_0", 8, 32, {"d": 2, "qs": 32},
      values=Int(Bits("qs", 8), signed=True), scale=D, rule="peak_to_highest_code")
_ggml("q2_k", 10, 256, {"s": 16, "qs": 64, "d": 2, "m": 2},
      values=Int(TWO_BIT_PLANES), scale=D, sub_scale=Int(Bits("s", 4, (16, 8))),
      minimum=M, sub_minimum=Int(Bits("s", 4, (16, 8), at=4)))
_ggml("q3_k", 11, 256, {"qh": 32, "qs": 64, "sl": 8, "sh": 4, "d": 2},
      values=Int(TWO_BIT_PLANES, K_HIGH_BITS, zero=4),
      scale=D, sub_scale=Int(_planes("sl", 4, 8, 16), _planes("sh", 2, 4, 16), zero=32))
_ggml("q4_k", 12, 256, {"d": 2, "m": 2, "s": 12, "qs": 128},
      values=Int(K_NIBBLES), **SIX_BIT_FACTORS)
_ggml("q5_k", 13, 256, {"d": 2, "m": 2, "s": 12, "qh": 32, "qs": 128},
      values=Int(K_NIBBLES, K_HIGH_BITS), **SIX_BIT_FACTORS)
_ggml("q6_k", 14, 256, {"qs": 128, "qh": 64, "s": 16, "d": 2},
      values=Int(_planes("qs", 4, 64, 256), _planes("qh", 2, 32, 256), zero=32),
      scale=D, sub_scale=Int(Bits("s", 8), signed=True))
_ggml("iq4_nl", 20, 32, {"d": 2, "qs": 16},
      values=Table(codebooks.IQ4, NIBBLES), scale=D)
_ggml("iq4_xs", 23, 256, {"d": 2, "sh": 2, "sl": 4, "qs": 128},
      values=Table(codebooks.IQ4, _planes("qs", 4, 16, 256)),
      scale=D, sub_scale=Int(Bits("sl", 4), Bits("sh", 2), zero=32))
_ggml("mxfp4", 39, 32, {"e": 1, "qs": 16},
      values=Table(codebooks.MXFP4, NIBBLES), scale=Table(codebooks.POWERS_OF_TWO, Bits("e", 8)),
      rule="peak_to_top_binade")
# fmt: on

KERNEL_QUANTIZED = (FORMATS["q4_0"], FORMATS["q8_0"])  # whose rules and layouts the quantize kernels have

HIGH_NIBBLE_FIRST = Bits("qs", 4, (2, -4), (8, 8), at=4)

_bitsandbytes("nf4", codebooks.NF4, HIGH_NIBBLE_FIRST, Absmax())
_bitsandbytes("fp4", codebooks.FP4, HIGH_NIBBLE_FIRST, Absmax())
_bitsandbytes("int8", codebooks.DYNAMIC_MAP, Bits("qs", 8), Absmax(nested_block_size=None))

BUILT_IN = frozenset(FORMATS)
