"""MLX's Metal kernels in the emulator, compiled from the headers in its wheel."""

import functools
from pathlib import Path

import numpy as np
import torch

from lowbit.arrays import cdiv, to_torch
from lowbit.formats.bits import read_code
from lowbit.metal_kernels import emulator
from lowbit.tensor import QuantizedTensor

# The formats whose weights MLX can hold, in groups of 32. Its affine mode is `scale * code + bias`.
FORMATS = ("q4_0", "q4_1", "q5_0", "q5_1", "q8_0", "mxfp4")
_TYPES = {torch.float32: "float", torch.float16: "half", torch.bfloat16: "bfloat16_t"}
_KERNELS = "mlx/backend/metal/kernels"
GROUP_SIZE, _MOST_VECTOR_ROWS = 32, 8


class Mlx:
    fast_math = False

    def __init__(self, folder: Path, strict: bool = False) -> None:
        """`folder` is the `mlx` package of the wheel mlx-metal, or MLX's source. `strict` is the emulator's option."""
        found = [root for root in (folder / "include", folder) if (root / _KERNELS / "quantized.h").is_file()]
        if not found:
            raise ValueError(f"{folder} must be MLX's package or source, but has no {_KERNELS}/quantized.h.")
        self._include, self._strict, self._kernel = found[:1], strict, functools.cache(self._compile)

    @staticmethod
    def weights_per_pass(format: str) -> int | None:
        """Of a lane in `qmv_fast`, over its four rows."""
        return 4 * (8 if format == "q8_0" else 16) if format in FORMATS else None

    def linear(self, x: torch.Tensor, w: QuantizedTensor) -> torch.Tensor:
        """For a matrix `x`, through `qmv_fast`, `qmv` or `qmm_t`. Affine scales take the dtype of `x`, as in MLX."""
        (m, k), n, bits = x.shape, w.shape[0], w.declaration.values.width
        mode, header = ("fp", "fp_quantized") if w.format == "mxfp4" else ("affine", "quantized")
        headers, y = ("steel/gemm/gemm", "quantized_utils", header), x.new_empty(m, n)
        buffers, unused = (*repacked(w, x.dtype), x.contiguous().clone(), y), [0] * 8
        common = f"{_TYPES[x.dtype]}, {GROUP_SIZE}, {bits}, false"
        if m > _MOST_VECTOR_ROWS:
            kernel = self._kernel(headers, f"{mode}_qmm_t, {common}, {str(n % 32 == 0).lower()}, false")
            threads, group = (32 * cdiv(n, 32), 2 * cdiv(m, 32), 2), (32, 2, 2)
            kernel(*buffers, k, n, m, *unused, threads=threads, group_size=group, arg_casts="int32")
        else:
            kernel = self._kernel(headers, f"{mode}_qmv{'_fast' * (n % 8 == 0 and k % 512 == 0)}, {common}, false")
            kernel(*buffers, k, n, *unused, threads=(32 * m, 2 * cdiv(n, 8)), group_size=(32, 2), arg_casts="int32")
        return y

    def attention(self, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
        """Over all keys, for one sequence of contiguous tensors of one dtype. Lengths over 1 are multiples of 32."""
        (_, q_len, heads, dim), (_, kv_len, kv_heads, _) = q.shape, k.shape
        out, kind = torch.empty_like(q), _TYPES[q.dtype]
        off = {"has_mask": False, "do_causal": False, "has_sinks": False, "window_size": 0}
        if q_len == 1:
            off |= {"query_transposed": False, "bool_mask": False, "float_mask": False}
            kernel = self._kernel(("sdpa_vector",), f"sdpa_vector, {kind}, {dim}", **off)
            numbers = heads // kv_heads, kv_len, *[dim, kv_heads * dim] * 2, dim**-0.5
            kernel(q, k, v, out, *numbers, *[0] * 7, threads=1024 * heads, group_size=1024)
            return out
        instance = f"attention, {kind}, 32, 16, {dim}, {dim}, 4, 1"
        off |= {"align_Q": True, "align_K": True, "save_lse": False}
        kernel = self._kernel(("steel/attn/kernels/steel_attention",), instance, **off)
        tiles = [q_len // 32, kv_len // 16]
        sizes = np.array([1, heads, dim, q_len, kv_len, heads // kv_heads, 0, *tiles, *tiles, 0, 0, 0], np.int32)
        sizes.view(np.float32)[6] = dim**-0.5
        strides = np.array([(0, dim, x.stride(1)) for x in (q, k, v, out)], np.int64)
        parameters = torch.from_numpy(np.r_[sizes.view(np.int64), strides.ravel()])
        kernel(q, k, v, out, parameters, *[0] * 4, threads=(q_len, 4 * heads), group_size=(32, 4))
        return out

    def _compile(self, headers: tuple[str, ...], instance: str, **constants: int) -> emulator.Kernel:
        source = "".join(f'#include "{_KERNELS}/{header}.h"\n' for header in ("utils", *headers))
        source += f'instantiate_kernel("only", {instance})'
        return emulator.compile_shader(
            source, language="4.0", include=self._include, constants=constants, strict=self._strict
        ).only


def repacked(w: QuantizedTensor, dtype: torch.dtype) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """MLX's three arrays: codes in order from the lowest bit, scales, and biases or an unused global scale."""
    format, data = w.declaration, w.arrays["data"].cpu().contiguous().numpy()
    codes = {role: read_code(data, format, part) for role, part in format.parts.items()}  # type: ignore[arg-type]
    width, lowest = format.values.width, getattr(format.values, "lowest", 0)
    unsigned = codes["values"] ^ -lowest if getattr(format.values, "signed", False) else codes["values"]
    packed = to_torch(np.packbits(unsigned[..., None] >> np.arange(width) & 1, bitorder="little"))
    if w.format == "mxfp4":
        return packed, to_torch(codes["scale"].astype(np.uint8)), torch.ones(1)
    scales, *minima = (to_torch(format.parts[role].entries[codes[role]]) for role in format.factors)  # type: ignore[union-attr]
    return packed, scales.to(dtype), (-minima[0] if minima else lowest * scales).to(dtype)
