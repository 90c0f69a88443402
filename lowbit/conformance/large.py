"""Cases with more rows than a grid axis holds, and more elements than a 32-bit offset reaches."""

import functools
import math
from collections.abc import Sequence

from lowbit.arrays import BFLOAT16
from lowbit.conformance.case import Case, Recipe, Tiling, arrays_in
from lowbit.conformance.draw import Draw
from lowbit.conformance.ops import OPS
from lowbit.conformance.plain import plain_arguments
from lowbit.formats import FORMATS, BlockFormat
from lowbit.tensor import QuantizedTensor

PERIOD = 7  # odd, so that an offset which wraps at a power of two lands on other values
WIDTH = 4096
GRID_ROWS, OFFSET_ELEMENTS = 2**16, 2**31
DEFAULT_FORMATS = ("q8_0", "q5_k", "nf4")

# The arguments that are repeated along their first axis, and the axis along which the outputs then repeat.
TILED: dict[str, list[tuple[tuple[str, ...], int]]] = {
    "dequantize": [(("w",), 0)],
    "quantize": [(("x",), 0)],
    "linear": [(("x",), 0), (("w",), 1)],
    "expert_linear": [(("x", "experts"), 0)],
    "tail_rope": [(("x", "positions"), 0)],
    "rmsnorm_rope": [(("x", "positions"), 0)],
    "softmax_topk": [(("logits",), 0)],
    "softmax_topk_dense": [(("logits",), 0)],
    "attention": [(("q", "k", "v"), 0)],
    "attention_partial": [(("q", "k", "v"), 0)],
    "merge_attention": [(("partials",), 0)],
}


def large_cases(ops: Sequence[str], formats: Sequence[str], seed: int) -> list[Recipe]:
    return [
        Recipe(op, format, functools.partial(_case, op, format, seed, names, axis, limit))
        for op in ops
        for format in (formats or DEFAULT_FORMATS if OPS[op].formats else () if formats else ("",))
        for names, axis in TILED[op]
        if not format or _repeats(FORMATS[format]) or (op != "quantize" and "w" not in names)
        for limit in ("rows", "elements")
    ]


def _repeats(format: BlockFormat) -> bool:
    """Whether repeating a tensor's arrays repeats its rows. It does not where a scale is for several rows."""
    return format.flat or format.separable_rows


def _case(op: str, format: str, seed: int, names: tuple[str, ...], axis: int, limit: str) -> Case:
    arguments = plain_arguments(op, Draw(seed, op, format, 0), BFLOAT16, PERIOD, WIDTH, options=False)
    values = [arguments[name] for name in names]
    parts = values if isinstance(values[0], QuantizedTensor) else arrays_in(values)
    least = GRID_ROWS / PERIOD if limit == "rows" else OFFSET_ELEMENTS / max(math.prod(part.shape) for part in parts)
    # A sixteenth more, so that many tiles lie past the limit and not only the last.
    tiling = Tiling(names, math.ceil(least * 17 / 16), axis)
    return Case(op, format, f"many {limit} of {names[0]}", arguments, gpu_only=True, tiling=tiling)
