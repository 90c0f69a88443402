"""`tail_rope` and `rmsnorm_rope`."""

import numpy as np


def tail_rope(
    x: np.ndarray,
    positions: np.ndarray,
    frequencies: np.ndarray,
    inverse: bool = False,
    out_dtype: np.dtype | None = None,
) -> np.ndarray:
    copied, tail = np.split(x.astype(np.float32), [x.shape[-1] - 2 * len(frequencies)], axis=-1)
    re, im, angle = tail[..., 0::2], tail[..., 1::2], _angles(positions, frequencies)
    sound = np.isfinite(re) & np.isfinite(im) & np.isfinite(angle)
    pairs = [np.where(sound, part, 0) for part in _rotate(re, im, -angle if inverse else angle)]
    y = np.concatenate([np.where(np.isfinite(copied), copied, 0), np.stack(pairs, -1).reshape(tail.shape)], axis=-1)
    return y.astype(out_dtype or x.dtype)


def rmsnorm_rope(
    x: np.ndarray,
    weight: np.ndarray | None,
    positions: np.ndarray,
    frequencies: np.ndarray,
    eps: float = 1e-6,
    weight_offset: float = 0.0,
    scale: float = 1.0,
    out_dtype: np.dtype | None = None,
) -> np.ndarray:
    heads, half = x.astype(np.float32), len(frequencies)
    if weight is not None:
        mean_square = np.sum(heads * heads, axis=-1, keepdims=True) / x.shape[-1]
        heads = heads / np.sqrt(mean_square + eps)
        heads = heads * (weight_offset + weight.astype(np.float32))
    first, second, rest = np.split(heads * scale, [half, 2 * half], axis=-1)
    result = np.concatenate([*_rotate(first, second, _angles(positions, frequencies)), rest], axis=-1)
    return result.astype(out_dtype or x.dtype)


def _angles(positions: np.ndarray, frequencies: np.ndarray) -> np.ndarray:
    return positions.astype(np.float32)[..., None, None] * frequencies


def _rotate(re: np.ndarray, im: np.ndarray, angle: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    cos, sin = np.cos(angle), np.sin(angle)
    return re * cos - im * sin, re * sin + im * cos
