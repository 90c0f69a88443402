"""`quantize` for the bitsandbytes formats, `q4_0` and `q8_0`."""

from typing import Any

import numpy as np

from lowbit.conformance.backends import Unsupported
from lowbit.formats import FORMATS
from lowbit.formats.codebooks import DYNAMIC_MAP
from lowbit.tensor import QuantizedTensor


def quantize(x: np.ndarray, format: str, **options: Any) -> QuantizedTensor:
    values = x.astype(np.float32).ravel()
    if FORMATS[format].flat:
        return _with_table(values, format, x.shape, **options)
    if format not in ("q4_0", "q8_0"):
        raise Unsupported(f"no quantiser for {format}")
    blocks = values.reshape(-1, 32)
    peak = np.take_along_axis(blocks, np.abs(blocks).argmax(axis=1, keepdims=True), axis=1)
    d = peak / -8 if format == "q4_0" else np.abs(peak) / 127
    scaled = np.nan_to_num(blocks * _reciprocal(d))
    if format == "q4_0":
        codes = np.minimum(scaled + 8.5, 15).astype(np.uint8)
        qs = codes[:, :16] | codes[:, 16:] << 4
    else:
        qs = np.trunc(scaled + np.copysign(np.float64(0.5), scaled)).astype(np.int8).view(np.uint8)
    stored = np.where(np.isfinite(peak), d, np.nan).astype(np.float16)
    return QuantizedTensor.from_ggml(np.hstack([stored.view(np.uint8), qs]), format, x.shape)


def _with_table(
    values: np.ndarray,
    format: str,
    shape: tuple[int, ...],
    block_size: int = 64,
    nested: bool = False,
    code: np.ndarray | None = None,
) -> QuantizedTensor:
    code = FORMATS[format].code if code is None else code
    codes, absmax = _nearest(values, code, block_size)
    if len(code) == 16:
        codes = np.pad(codes, (0, len(codes) % 2))
        codes = codes[0::2] << 4 | codes[1::2]
    scales: dict[str, Any] = {"absmax": absmax}
    if nested:
        finite, group = absmax[np.isfinite(absmax)], 256 if len(code) == 16 else block_size
        offset = np.sum(finite / len(finite), keepdims=True)
        scales["absmax"], scales["nested_absmax"] = _nearest(absmax - offset, DYNAMIC_MAP, group)
        scales |= {"offset": offset, "nested_code": DYNAMIC_MAP, "nested_block_size": group}
    return QuantizedTensor.from_codes(codes, format, shape, block_size=block_size, code=code, **scales)


def _nearest(values: np.ndarray, code: np.ndarray, block_size: int) -> tuple[np.ndarray, np.ndarray]:
    blocks = np.pad(values, (0, -len(values) % block_size)).reshape(-1, block_size)
    absmax = np.abs(blocks).max(axis=1, keepdims=True)
    shrink = np.where(absmax > 2.0**126, np.float32(0.25), np.float32(1))  # or its reciprocal would be subnormal
    order = np.argsort(code)
    midpoints = (code[order][:-1] + code[order][1:]) / 2
    codes = order[np.searchsorted(midpoints, blocks * shrink * _reciprocal(absmax * shrink))]
    return codes.astype(np.uint8).ravel()[: len(values)], absmax[:, 0]


def _reciprocal(x: np.ndarray) -> np.ndarray:
    return np.where(np.abs(x) < 2.0**-126, 0, 1 / x)
