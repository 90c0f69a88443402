"""`expert_linear` with 8 of 128 experts, beside one `linear` that does the same work."""

import functools
from collections.abc import Iterator

import torch

from lowbit import triton_kernels as tk
from lowbit.bench.linear import TOLERANCE
from lowbit.bench.results import OURS, Options, Row, counted
from lowbit.bench.timing import device_us, host_us, require_close
from lowbit.bench.weights import cold_copies, random_weights
from lowbit.tensor import QuantizedTensor

DEVICE = "cuda"
FORMATS = ("q4_k",)
TOKENS = (1, 64, 4096)
SHAPES = ((768, 2048),)  # as in Qwen3-30B-A3B
N_EXPERTS, TOP_K = 128, 8


def run(options: Options) -> Iterator[Row]:
    for format in options.formats or FORMATS:
        for shape in options.shapes or SHAPES:
            w = random_weights(format, (N_EXPERTS, *shape), DEVICE)
            for tokens in options.rows or TOKENS:
                yield _measure(w, tokens)


def _measure(w: QuantizedTensor, tokens: int) -> Row:
    _, n, k = w.shape
    x = torch.randn(tokens, k, dtype=torch.bfloat16, device=DEVICE)
    # Together these choose every expert, so that a rotation through them and the copies of w finds nothing in L2.
    choices = torch.rand(tokens, N_EXPERTS, device=DEVICE).argsort(dim=1).split(TOP_K, dim=1)
    weights = cold_copies(w)
    calls = [(copy, experts.contiguous()) for experts in choices[: 16 if tokens < 64 else 2] for copy in weights]
    experts = calls[0][1]

    sample = slice(-32, None)
    expected = torch.einsum("tk,tsnk->tsn", x[sample].float(), tk.dequantize(w)[experts[sample]])
    require_close(f"expert_linear ({w.format})", tk.expert_linear(x, w, experts)[sample], expected, TOLERANCE)
    ours = device_us(lambda call: tk.expert_linear(x, *call), calls, 1)

    used = len(experts.unique())
    stacked = random_weights(w.format, (used * n, k), DEVICE)
    rows = torch.randn(tokens * TOP_K // used, k, dtype=torch.bfloat16, device=DEVICE)
    times = {OURS: ours, "one linear": device_us(functools.partial(tk.linear, rows), cold_copies(stacked))}
    host = {OURS: host_us(lambda: tk.expert_linear(x, w, experts))}
    group, flops = f"{w.format}, {counted(tokens, 'token')}", 2 * experts.numel() * n * k
    return Row("expert_linear", group, f"{N_EXPERTS}×{n}×{k}", times, host, stacked.nbytes, flops, w.format, tokens)
