"""`linear` and `expert_linear` beside the fastest 4-bit matmuls of Hopper: Humming, Machete and Marlin.

Those that are installed take part. Each has weights of its own layout, and is checked against their decoded values.
"""

import functools
import statistics
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor
from torch.nn import functional

from lowbit import triton_kernels as tk
from lowbit.bench import peer_humming, peer_vllm
from lowbit.bench.int4 import Int4, Layer, copies_of
from lowbit.bench.linear import PEER_TOLERANCE
from lowbit.bench.plain_torch import expert_linear
from lowbit.bench.results import OURS, Options, Row, counted
from lowbit.bench.timing import device_us, require_close
from lowbit.bench.weights import cold_copies, random_weights

DEVICE = "cuda"
FORMATS, ROWS, SHAPES = ("q4_0", "q4_k"), (1, 16, 64, 512, 4096), ((14336, 4096), (4096, 4096))
EXPERTS, TOP_K, TOKENS = (128, 1536, 2048), 8, (64, 4096)
ROUNDS, FP8_FROM = 3, 512
FP8_TOLERANCE = 0.3  # of the unrounded product: eight times the standard deviation that rounding both operands gives
FASTEST, DENSE = "fastest peer", "dense"
CASES = ("linear", "experts")

Timer = Callable[[], float]


def run(options: Options) -> Iterator[Row]:
    formats, cases = options.formats or FORMATS, options.groups or CASES
    if "linear" in cases:
        for shape in options.shapes or SHAPES:
            yield from _linear(formats, shape, options.rows or ROWS)
    if "experts" in cases and not options.shapes:
        yield from _experts(formats, options.rows or TOKENS)


def _linear(formats: Sequence[str], shape: tuple[int, int], rows: Sequence[int]) -> Iterator[Row]:
    peers: dict[str, Layer] = {}
    weights = functools.partial(Int4.random, shape, device=DEVICE)
    if peer_humming.is_installed():
        peers |= {f"Humming g{group}": peer_humming.layer(weights(group), rows) for group in (32, 128)}
    if peer_vllm.is_installed():
        peers |= {f"Marlin g{group}": peer_vllm.marlin(weights(group)) for group in (32, 128)}
        peers["Machete g128"] = peer_vllm.machete(weights(128))
    ours, dense = _ours(tk.linear, formats, shape), weights(32).decoded().bfloat16()
    layers = ours | peers | {DENSE: Layer(lambda x, copy: functional.linear(x, *copy), copies_of(dense), dense.float())}
    for m in rows:
        x = torch.randn(m, shape[1], dtype=torch.bfloat16, device=DEVICE)
        timers = {name: _linear_timer(name, layer, x, PEER_TOLERANCE) for name, layer in layers.items()}
        for name, layer in ours.items() if m >= FP8_FROM else ():
            in_fp8 = layer._replace(multiply=functools.partial(tk.linear, activations="fp8"))
            timers[f"{name} in FP8"] = _linear_timer(f"{name} in FP8", in_fp8, x, FP8_TOLERANCE)
        times = _in_turns(timers)
        others = {name: times[name] for name in peers} | (
            {FASTEST: min(map(times.__getitem__, peers))} if peers else {}
        )
        for name in (name for name in timers if name not in (*peers, DENSE)):
            beside = {OURS: times[name], **others, DENSE: times[DENSE]}
            yield Row("4-bit linear", f"{name}, {counted(m, 'row')}", "{}×{}".format(*shape), beside)


def _linear_timer(name: str, layer: Layer, x: Tensor, tolerance: float) -> Timer:
    require_close(name, layer.multiply(x, layer.copies[0])[-128:], x[-128:].float() @ layer.decoded.T, tolerance)
    return functools.partial(device_us, functools.partial(layer.multiply, x), layer.copies, 24 if len(x) < 512 else 4)


def _experts(formats: Sequence[str], token_counts: Sequence[int]) -> Iterator[Row]:
    weights = Int4.random(EXPERTS, 32, DEVICE)
    dense = weights.decoded().bfloat16()
    peers = {
        f"{DENSE}, with its sort": Layer(lambda x, copy, experts: expert_linear(x, copy[0], experts), [(dense,)], dense)
    }
    if peer_humming.is_installed():
        peers["Humming g32, sorted beforehand"] = peer_humming.layer(weights, [TOP_K * each for each in token_counts])
    layers = _ours(tk.expert_linear, formats, EXPERTS) | peers
    for tokens in token_counts:
        x = torch.randn(tokens, EXPERTS[2], dtype=torch.bfloat16, device=DEVICE)
        choices = torch.rand(tokens, EXPERTS[0], device=DEVICE).argsort(dim=1).split(TOP_K, dim=1)
        routings = [each.contiguous() for each in choices[: 16 if tokens < 64 else 2]]
        times = _in_turns({name: _experts_timer(name, layer, x, routings) for name, layer in layers.items()})
        for name in formats:
            beside = {OURS: times[name]} | {peer: times[peer] for peer in peers}
            yield Row("4-bit experts", f"{name}, {counted(tokens, 'token')}", "{}×{}×{}".format(*EXPERTS), beside)


def _experts_timer(name: str, layer: Layer, x: Tensor, routings: list[Tensor]) -> Timer:
    for experts in routings:
        result = layer.multiply(x, layer.copies[0], experts).view(*experts.shape, -1)[-4:]
        expected = torch.einsum("tk,tsnk->tsn", x[-4:].float(), layer.decoded[experts[-4:]].float())
        require_close(name, result, expected, PEER_TOLERANCE)
    calls = [(copy, experts) for experts in routings for copy in layer.copies]
    return functools.partial(device_us, lambda call: layer.multiply(x, *call), calls, 1)


def _ours(op: Callable[..., Tensor], formats: Sequence[str], shape: tuple[int, ...]) -> dict[str, Layer]:
    weights = {name: random_weights(name, shape, DEVICE) for name in formats}
    return {name: Layer(op, cold_copies(w), tk.dequantize(w)) for name, w in weights.items()}


def _in_turns(timers: dict[str, Timer]) -> dict[str, float]:
    """Medians over rounds that start at different places, since a card at its power limit favours whoever is first."""
    names, times = list(timers), {name: list[float]() for name in timers}
    for first in range(0, len(names), -(-len(names) // ROUNDS)):
        for name in names[first:] + names[:first]:
            times[name].append(timers[name]())
    return {name: statistics.median(each) for name, each in times.items()}
