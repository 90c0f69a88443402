"""`attention` on bfloat16, beside FlexAttention and cuDNN. Each is given the memory layout that it asks for."""

import functools
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from torch.nn.functional import scaled_dot_product_attention

from lowbit import triton_kernels as tk
from lowbit.bench.compile_ahead import Calls
from lowbit.bench.results import OURS, Options, Row
from lowbit.bench.timing import copies_for, device_us, host_us, require_close

DEVICE = "cuda"
TOLERANCE = 0.04  # roundings to bfloat16 of the probabilities and the result, in units of the result's RMS
CHECKED_QUERIES = 64

Inputs = list[torch.Tensor]  # q, k and v


class Problem(NamedTuple):
    group: str
    batch: int
    q_len: int
    kv_len: int
    heads: int
    kv_heads: int
    dim: int
    window: int | None = None
    soft_cap: float | None = None

    def inputs(self, device: str) -> Inputs:
        q, kv = (self.batch, self.q_len, self.heads, self.dim), (self.batch, self.kv_len, self.kv_heads, self.dim)
        return [torch.randn(shape, dtype=torch.bfloat16, device=device) for shape in (q, kv, kv)]

    def ranges(self, device: str) -> tuple[torch.Tensor, torch.Tensor]:
        """The first and the last key of each query."""
        last = torch.arange(self.kv_len - self.q_len, self.kv_len, device=device)
        return last - (self.window or self.kv_len) + 1, last

    def ours(self, device: str) -> functools.partial[torch.Tensor]:
        first = self.ranges(device)[0] if self.window else None
        return functools.partial(tk.attention, first=first, soft_cap=self.soft_cap)


PROBLEMS = (
    *(
        Problem(group, 1, 8192, 8192, *heads, window, soft_cap)
        for group, window, soft_cap in (
            ("causal", None, None),
            ("window 4096, cap", 4096, 50),
        )
        for heads in ((32, 16, 128), (16, 8, 256))
    ),
    *(Problem("causal, short", 16, 512, 512, *heads) for heads in ((32, 16, 128), (16, 8, 256))),
    *(
        Problem(group, *shape, None, soft_cap)
        for group, soft_cap in (("decode", None), ("decode, cap", 50))
        for shape in ((1, 1, 8192, 16, 8, 256), (1, 1, 32768, 32, 16, 128), (32, 1, 4096, 32, 16, 128))
    ),
)
CASES = list(dict.fromkeys(problem.group for problem in PROBLEMS))


def run(options: Options) -> Iterator[Row]:
    for problem in _problems(options):
        yield _measure(problem, options)
        torch.compiler.reset()  # or torch would stop compiling after eight shapes


def first_calls(options: Options) -> Iterator[Calls]:
    for problem in _problems(options):
        yield [functools.partial(problem.ours("meta"), *problem.inputs("meta"))]


def _problems(options: Options) -> list[Problem]:
    return [problem for problem in PROBLEMS if not options.groups or problem.group in options.groups]


def _measure(problem: Problem, options: Options) -> Row:
    group, batch, q_len, kv_len, heads, kv_heads, dim, window, soft_cap = problem
    nbytes = 4 * batch * dim * (q_len * heads + kv_len * kv_heads)
    sets = [problem.inputs(DEVICE) for _ in range(copies_for(nbytes))]
    (first, last), attend = problem.ranges(DEVICE), problem.ours(DEVICE)
    expected = _last_queries(sets[0], first, last, soft_cap)

    def ours(inputs: Inputs) -> torch.Tensor:
        return attend(*inputs)

    require_close(f"attention ({group})", ours(sets[0])[:, -CHECKED_QUERIES:], expected, TOLERANCE)
    calls = 4 if q_len > 1 else 24
    times, host = {OURS: device_us(ours, sets, calls)}, {OURS: host_us(lambda: ours(sets[0]), calls)}

    sets = [[x.transpose(1, 2).contiguous() for x in inputs] for inputs in sets]
    peers = {"FlexAttention": _flex(problem)} if options.wants("FlexAttention") else {}
    if not (window or soft_cap):
        peers["cuDNN"] = cudnn_attention
    for name, peer in peers.items():
        require_close(name, peer(sets[0]).transpose(1, 2)[:, -CHECKED_QUERIES:], expected, TOLERANCE)
        times[name] = device_us(peer, sets, calls)
    flops = 4 * batch * heads * dim * int((last - first.clamp(min=0) + 1).sum())
    return Row("attention", group, f"{batch}×{kv_len}, {heads}/{kv_heads}×{dim}", times, host, nbytes, flops)


def _last_queries(inputs: Inputs, first: torch.Tensor, last: torch.Tensor, soft_cap: float | None) -> torch.Tensor:
    """The result for the last few queries, in float32 from a whole score matrix."""
    q, k, v = inputs[0][:, -CHECKED_QUERIES:].float(), inputs[1].float(), inputs[2].float()
    logits = torch.einsum("bihgd,bjhd->bhgij", q.unflatten(2, (k.shape[2], -1)), k) * q.shape[3] ** -0.5
    if soft_cap:
        logits = soft_cap * torch.tanh(logits / soft_cap)
    j = torch.arange(k.shape[1], device=DEVICE)
    hidden = (j < first[-CHECKED_QUERIES:, None]) | (j > last[-CHECKED_QUERIES:, None])
    return torch.einsum("bhgij,bjhd->bihgd", logits.masked_fill(hidden, -torch.inf).softmax(-1), v).flatten(2, 3)


def _flex(problem: Problem) -> Callable[[Inputs], torch.Tensor]:
    window, soft_cap, mask = problem.window or problem.kv_len, problem.soft_cap, None
    if problem.q_len > 1:
        lengths = problem.q_len, problem.kv_len
        mask = create_block_mask(lambda b, h, i, j: (j <= i) & (i - j < window), None, None, *lengths, device=DEVICE)
    cap = (lambda s, b, h, i, j: soft_cap * torch.tanh(s / soft_cap)) if soft_cap else None
    flex: Callable[..., torch.Tensor] = torch.compile(flex_attention, dynamic=False)
    return lambda inputs: flex(*inputs, score_mod=cap, block_mask=mask, enable_gqa=True)


def cudnn_attention(inputs: Inputs) -> torch.Tensor:
    q, k, v = inputs
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        return scaled_dot_product_attention(q, k, v, is_causal=q.shape[2] > 1, enable_gqa=True)
