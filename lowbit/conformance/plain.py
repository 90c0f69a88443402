"""Inputs as an ordinary test draws them: normal values, round sizes, contiguous memory."""

import numpy as np

from lowbit import ref
from lowbit.conformance.draw import Draw
from lowbit.conformance.op import Arguments
from lowbit.conformance.oracle import evaluate
from lowbit.formats import FORMATS
from lowbit.rope import rope_frequencies
from lowbit.tensor import QuantizedTensor


def plain_arguments(op: str, draw: Draw, dtype: np.dtype, rows: int, width: int, options: bool) -> Arguments:
    """`rows` is the first axis, and `width` that of a row of weights. `options` turns on what is off by default."""

    def normal(*shape: int, dtype: np.dtype = dtype) -> np.ndarray:
        return draw.floats(shape, dtype, texture="normal")

    def weights(*shape: int, scale: float = width**-0.5) -> QuantizedTensor:
        return evaluate(ref.quantize, scale * normal(*shape, width, dtype=float32), format=draw.format, **nested)

    float32: np.dtype = np.dtype(np.float32)
    nested = {"nested": True} if options and draw.format and FORMATS[draw.format].flat else {}
    match op:
        case "dequantize":
            lookup = {"rows": draw.integers([rows], np.int32, 0, rows - 1)} if options else {}
            return {"w": weights(rows, scale=1.0), "out_dtype": dtype, **lookup}
        case "quantize":
            return {"x": normal(rows, width), "format": draw.format, **nested}
        case "linear":
            return {"x": normal(rows, width), "w": weights(rows), "bias": normal(rows) if options else None}
        case "expert_linear":
            x = normal(rows, 2, width) if options else normal(rows, width)
            return {"x": x, "w": weights(4, 8), "experts": draw.integers((rows, 2), np.int32, 0, 3)}
        case "tail_rope" | "rmsnorm_rope":
            positions = draw.integers((rows, 2), np.int32, 0, 2047)
            shared = {"x": normal(rows, 2, 2, 128), "positions": positions, "frequencies": rope_frequencies(64, 1e4)}
            if op == "tail_rope":
                return shared | {"inverse": options}
            return shared | {"weight": normal(128), "weight_offset": float(options), "scale": 0.5 if options else 1.0}
        case "softmax_topk" | "softmax_topk_dense":
            return {"logits": normal(rows, 128), "k": 4, "renormalize": not options}
        case "attention" | "attention_partial":
            last = np.arange(60, 64, dtype=np.int32)
            q, k, v = normal(rows, 4, 4, 64), normal(rows, 64, 2, 64), normal(rows, 64, 2, 64)
            return {"q": q, "k": k, "v": v, "last": last} | ({"first": last - 31, "soft_cap": 50.0} if options else {})
    assert op == "merge_attention", op
    shapes = (rows, 1, 4, 128), (rows, 1, 4), (rows, 1, 4)
    partials = [[normal(*shape, dtype=float32) for shape in shapes] for _ in range(2 + options)]
    return {"partials": [(out, max_logit, 1 + np.abs(exp_sum)) for out, max_logit, exp_sum in partials]}
