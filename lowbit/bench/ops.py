"""Each op and layer as a user calls it, beside plain torch: eagerly, under `torch.compile`, and from a CUDA graph."""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lowbit import nn
from lowbit import triton_kernels as tk
from lowbit.bench import plain_torch
from lowbit.bench.any_op import plain_call
from lowbit.bench.results import OURS, Options, Row
from lowbit.bench.timing import copies_for, device_us, require_near, wall_us
from lowbit.conformance.case import arrays_in, map_arrays
from lowbit.conformance.ops import OPS
from lowbit.pages import PAGE_TOKENS

FORMAT, ROWS, SHAPE = "q4_k", (3, 3000), (5120, 3072)
ROWS_PER_SEQUENCE = 100  # an op over a cache takes a sequence where the others take that many rows
MOST_COPIES, LAYERS = 24, 32
TORCH, CASES = "torch", tk.__all__
TOLERANCE = 0.02  # a few roundings to bfloat16
# torch breaks ties in another way, or gives its results in another form.
_NOT_COMPARED = ("softmax_topk_dense", "quantize", "write_pages")


class Call(NamedTuple):
    """An op's arguments, and those of `plain`: the function that does its work without lowbit."""

    name: str
    plain: str
    arguments: dict[str, Any]
    dense: dict[str, Any]
    format: str
    rows: int
    sizes: str

    def row(self, title: str, times: dict[str, float]) -> Row:
        return Row(title, self.name, self.sizes, times, format=self.format, batch=self.rows)


def run(options: Options) -> Iterator[Row]:
    for call in calls(options.groups or CASES, options):
        yield from _measure(call)
        if call.name in _LAYERS:
            yield from _LAYERS[call.name](call)
        torch.compiler.reset()  # or torch would stop compiling after eight shapes


def calls(names: Sequence[str], options: Options) -> Iterator[Call]:
    cases = options.formats or [FORMAT], options.shapes or [SHAPE], options.rows or ROWS
    for name, format, shape, rows in itertools.product(names, *cases):
        plain = name.removeprefix("paged_").removesuffix("_partial")
        format = "q8_0" if name.endswith("quantize") else format if OPS[name].formats else ""
        is_over_a_cache = plain in ("attention", "read_pages", "write_pages")
        arguments, sizes = plain_call(name, format, shape, -(-rows // ROWS_PER_SEQUENCE) if is_over_a_cache else rows)
        yield Call(name, plain, arguments, _dense(name, arguments), format, rows, sizes)


def _dense(name: str, given: dict[str, Any]) -> dict[str, Any]:
    def decoded(pool: str, format: str) -> Tensor:
        options = {"format": given[format], "rotate": given["rotate"], "out_dtype": torch.bfloat16}
        return tk.read_pages(given[pool], given["table"], given["lengths"], **options)

    if name.startswith("paged_"):
        return {"q": given["q"], "k": decoded("keys", "key_format"), "v": decoded("values", "value_format")}
    if name == "read_pages":
        return given | {"pool": decoded("pool", "format").flatten(0, 1).unflatten(0, (-1, PAGE_TOKENS))}
    if name == "write_pages":
        return given | {"keys": torch.zeros_like(given["k"]), "values": torch.zeros_like(given["v"])}
    if name == "joint_linear":
        return given | {"weights": [tk.dequantize(w, torch.bfloat16) for w in given["weights"]]}
    return given | {"w": tk.dequantize(given["w"], torch.bfloat16)} if name.endswith("linear") else given


def _measure(call: Call) -> Iterator[Row]:
    functions = {OURS: getattr(tk, call.name), TORCH: getattr(plain_torch, call.plain)}
    arguments = {OURS: call.arguments, TORCH: call.dense}
    compiled = {side: torch.compile(_calling(functions[side]), dynamic=False, fullgraph=True) for side in functions}
    for title, each in (
        ("eager torch", {side: _calling(functions[side]) for side in functions}),
        ("compiled torch", compiled),
    ):
        ours, theirs = (arrays_in(each[side](arguments[side])) for side in each)
        if call.name not in _NOT_COMPARED:
            require_near(f"{call.name} ({title})", ours[0][..., : theirs[0].shape[-1]], theirs[0], TOLERANCE)
        yield call.row(title, {side: wall_us(functools.partial(each[side], arguments[side])) for side in each})
    count = min(MOST_COPIES, copies_for(sum(array.nbytes for array in arrays_in(call.arguments))))
    copies = {side: [map_arrays(torch.clone, arguments[side]) for _ in range(count)] for side in arguments}
    yield call.row("CUDA graph", {side: device_us(compiled[side], copies[side], 4) for side in compiled})


def _calling(function: Callable[..., Any]) -> Callable[[dict[str, Any]], Any]:
    return lambda arguments: function(**arguments)


def _layer_rows(call: Call, name: str, ours: Callable[..., Tensor], theirs: Callable[..., Tensor]) -> Iterator[Row]:
    """Both take x."""
    layers, x = {OURS: ours, TORCH: theirs}, call.arguments["x"].clone().requires_grad_()
    grad = torch.randn_like(ours(x))

    def both_passes(layer: Callable[..., Tensor]) -> Tensor:
        return torch.autograd.grad(layer(x), x, grad)[0]

    require_near(f"the gradient of {name}", both_passes(ours), both_passes(theirs), TOLERANCE)
    for how, use in {"": lambda layer: layer(call.arguments["x"]), ", with its gradient": both_passes}.items():
        times = {side: wall_us(functools.partial(use, layer)) for side, layer in layers.items()}
        yield call._replace(name=name + how).row("eager torch", times)


def _linear_layers(call: Call) -> Iterator[Row]:
    w, dense = call.arguments["w"], torch.nn.Linear(1, 1, bias=False)
    dense.weight = torch.nn.Parameter(call.dense["w"], requires_grad=False)
    yield from _layer_rows(call, "nn.Linear", nn.Linear(w), dense)
    tables = {OURS: nn.Embedding(w, dtype=torch.bfloat16), TORCH: torch.nn.Embedding.from_pretrained(dense.weight)}
    ids = torch.randint(w.shape[0], (call.rows,), device=dense.weight.device)
    require_near("nn.Embedding", tables[OURS](ids), tables[TORCH](ids), 0)
    times = {side: wall_us(functools.partial(table, ids)) for side, table in tables.items()}
    yield call._replace(name="nn.Embedding").row("eager torch", times)


def _expert_layers(call: Call) -> Iterator[Row]:
    ours = functools.partial(nn.Experts(call.arguments["w"]), experts=call.arguments["experts"])
    theirs = functools.partial(plain_torch.expert_linear, w=call.dense["w"], experts=call.dense["experts"])
    return _layer_rows(call, "nn.Experts", ours, theirs)


def _growing_cache(call: Call) -> Iterator[Row]:
    """Every step has a new length, which the first of a model's layers plans for the others."""
    q, k, v = (call.arguments[name] for name in "qkv")

    def step(attend: Callable[..., Tensor], lengths: Iterator[int]) -> None:
        length = next(lengths)
        keys, values = k[:, :length], v[:, :length]
        for _ in range(LAYERS):
            attend(q, keys, values)

    sides: dict[str, Callable] = {OURS: tk.attention, TORCH: plain_torch.attention}
    lengths = {side: itertools.cycle(range(k.shape[1] // 2, k.shape[1])) for side in sides}
    times = {side: wall_us(functools.partial(step, sides[side], lengths[side]), 2) / LAYERS for side in sides}
    yield call._replace(name="attention, on a growing cache").row("eager torch", times)


_LAYERS = {"linear": _linear_layers, "expert_linear": _expert_layers, "attention": _growing_cache}
