"""A decoding step of Llama-3-8B with random Q4_K_M weights, beside dense bfloat16 and bitsandbytes' NF4.

All three share the attention, the RoPE and the compiled code between the matmuls. Only the matrices differ.
"""

import functools
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor
from torch.nn import functional

from lowbit import nn
from lowbit import triton_kernels as tk
from lowbit.bench import peer_bitsandbytes
from lowbit.bench.decoder import Decoder, Layer, Matmul, Model, Sizes
from lowbit.bench.linear import PEER_TOLERANCE, TOLERANCE
from lowbit.bench.results import OURS, Options, Row, WrongResult
from lowbit.bench.timing import REPLAYS, WARM_UP_REPLAYS, device_us, require_close
from lowbit.bench.weights import random_weights

DEVICE = "cuda"
BATCHES = (1, 16)
LARGEST_BATCH = 128  # other suites take thousands of rows, and no card holds a cache for that many sequences
SIZES = Sizes()
CONTEXT = 512
DENSE, BITSANDBYTES = "dense bf16", "bitsandbytes NF4"

_STEPS = 2 + WARM_UP_REPLAYS + REPLAYS


def run(options: Options) -> Iterator[Row]:
    batches = [rows for rows in options.rows or BATCHES if rows <= LARGEST_BATCH]
    if not batches:
        return
    times: dict[int, dict[str, float]] = {batch: {} for batch in batches}
    memory = {}
    for name in (OURS, DENSE, BITSANDBYTES) if peer_bitsandbytes.can_multiply("nf4") else (OURS, DENSE):
        before = torch.cuda.memory_allocated()
        model = _build(name, batches)
        memory[name] = torch.cuda.memory_allocated() - before
        for batch in batches:
            times[batch][name] = _time(name, model, batch)
        del model
        torch.cuda.empty_cache()
    for batch in batches:
        yield Row("decode", f"batch {batch}", f"Llama-3-8B, {CONTEXT} keys", times[batch], weight_bytes=memory)


def gets_six_bits(layer: int, layers: int) -> bool:
    """Where Q4_K_M puts Q6_K in V and the down projection: the first and last eighth, and every third layer between."""
    eighth = layers // 8
    return layer < eighth or layer >= 7 * layers // 8 or (layer - eighth) % 3 == 2


def _build(name: str, batches: Sequence[int]) -> Model:
    width, hidden, kv_width = SIZES.width, SIZES.hidden, SIZES.kv_heads * SIZES.head_dim
    q_width, checked = SIZES.heads * SIZES.head_dim, set()

    def matrix(format: str, n: int, k: int) -> Matmul:
        w = random_weights("nf4" if name == BITSANDBYTES else format, (n, k), DEVICE)
        if name == DENSE:
            return functools.partial(functional.linear, weight=tk.dequantize(w, torch.bfloat16))
        matmul: Matmul = nn.Linear(w)
        if name == BITSANDBYTES:
            matmul = functools.partial(peer_bitsandbytes.linear, converted=peer_bitsandbytes.convert(w))
        if (w.format, n, k) not in checked:
            checked.add((w.format, n, k))
            for batch in batches:
                x = torch.randn(batch, k, dtype=torch.bfloat16, device=DEVICE)
                tolerance = TOLERANCE if name == OURS else PEER_TOLERANCE
                require_close(f"{name} ({w.format}, {n}×{k})", matmul(x), x.float() @ tk.dequantize(w).T, tolerance)
        return matmul

    def norm() -> Tensor:
        return torch.ones(width, dtype=torch.bfloat16, device=DEVICE)

    def layer(format: str) -> Layer:
        if name == OURS and format != "q4_k":
            qkv = [matrix("q4_k", q_width + kv_width, width), matrix(format, kv_width, width)]
        else:
            qkv = [matrix("q4_k", q_width + 2 * kv_width, width)]
        output, gate_up = matrix("q4_k", width, q_width), matrix("q4_k", 2 * hidden, width)
        return Layer(norm(), qkv, output, norm(), gate_up, matrix(format, width, hidden))

    table = random_weights("q4_k", (SIZES.vocabulary, width), DEVICE)
    embed: Callable[[Tensor], Tensor] = nn.Embedding(table, dtype=torch.bfloat16)
    if name != OURS:
        embed = functools.partial(functional.embedding, weight=tk.dequantize(table, torch.bfloat16))
    layers = [layer("q6_k" if gets_six_bits(index, SIZES.layers) else "q4_k") for index in range(SIZES.layers)]
    return Model(embed, layers, norm(), matrix("q6_k", SIZES.vocabulary, width))


@torch.no_grad()
def _time(name: str, model: Model, batch: int) -> float:
    shape = (SIZES.layers, 2, batch, CONTEXT + _STEPS, SIZES.kv_heads, SIZES.head_dim)
    torch.compiler.reset()  # each batch size compiles anew, and torch gives up after a few
    fuse = functools.partial(torch.compile, fullgraph=True, dynamic=False)
    decoder = Decoder(tk, SIZES, torch.randn(shape, dtype=torch.bfloat16, device=DEVICE), fuse)
    decoder.position.fill_(CONTEXT)
    tokens = torch.randint(SIZES.vocabulary, (batch,), device=DEVICE)
    if not decoder.step(model, tokens).isfinite().all():
        raise WrongResult(f"{name} gave logits that are not finite.")
    return device_us(functools.partial(decoder.step, model), [tokens], calls=1)
