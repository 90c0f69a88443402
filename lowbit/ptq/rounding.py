"""Packs a model's matrices as well as what is known of their inputs allows."""

import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from lowbit import ops, ref
from lowbit.arrays import cdiv
from lowbit.formats import BlockFormat, find_format
from lowbit.nn import surgery
from lowbit.nn.models import adapt
from lowbit.nn.packed import PackedWeight
from lowbit.nn.quantizing import joined
from lowbit.ptq.blocks import chosen_device
from lowbit.ptq.feedback import takes_feedback, with_feedback
from lowbit.ptq.jax_bridge import in_jax, in_parallel, is_shared
from lowbit.ptq.matrices import matrices_of, uses_of, with_statistics
from lowbit.ptq.moments import factor, plain_importance
from lowbit.ptq.progress import Track, untracked
from lowbit.ptq.recording import Statistics
from lowbit.tensor import QuantizedTensor

# A search takes seconds to compile for each shape, so it gets the weights in runs of a fixed length.
SHORT_RUN, GPU_RUN = 2**15, 2**24
CPU_SLAB, GPU_SLAB = 2**20, 2**26  # weights that get their feedback at once


def quantize_weights(
    model: Any,
    formats: Mapping[str, str],
    calibration: Iterable[tuple[str, Statistics]] = (),
    *,
    importance: Mapping[str, Tensor] | None = None,
    device: torch.device | str | None = None,
    track: Track = untracked,
) -> dict[str, QuantizedTensor]:
    """The layers that `formats` names, packed and on the host. The model stays dense until `pack_model`.

    Each gets its statistics from `calibration` and its `importance`, where these have it, as in `quantize_matrix`.
    """
    matrices, importance = matrices_of("quantize_weights", model, formats), importance or {}
    packed, device = {}, chosen_device(device)
    for name, statistics in track(with_statistics(matrices, calibration), "Rounding", total=len(matrices)):
        known: dict[str, Any] = {"statistics": statistics, "importance": importance.get(name)}
        try:
            packed[name] = quantize_matrix(matrices[name].to(device), formats[name], **known).to("cpu")
        except ValueError as error:
            raise ValueError(f"at {name}: {error}") from None
    return {name: packed[name] for name in matrices}


def pack_model(model: Any, weights: Mapping[str, QuantizedTensor]) -> Any:
    """Puts the result of `quantize_weights` in the place of the dense weights. Gives the model back."""
    matrices, uses = matrices_of("pack_model", model, weights), uses_of(model)
    plans: dict[Any, dict[str, PackedWeight]] = {}
    for name, w in weights.items():
        if tuple(w.shape) != matrices[name].shape:
            raise ValueError(f"pack_model: {name} is {list(w.shape)}, but must be {list(matrices[name].shape)}.")
        packed = PackedWeight(w.to(matrices[name].device))
        for use in uses[name]:
            plans.setdefault(use.module, {})[use.part] = packed
    if any(parts.keys() != surgery.dense_weights(module).keys() for module, parts in plans.items()):
        raise ValueError("pack_model: the projections of a block's experts must be all packed or all dense.")
    for module, parts in plans.items():
        surgery.pack(module, parts, None)
    adapt(model)
    return model


def quantize_matrix(
    w: Tensor, format: str, *, statistics: Statistics | None = None, importance: Tensor | None = None
) -> QuantizedTensor:
    """Packs `[out, in]` or `[experts, out, in]` on its device. With `statistics`, a scalar format gets error feedback.

    `importance` is `[in]`, or has a row for each expert. It chooses the scales, and comes from `statistics` by default.
    """
    found = find_format(format, "quantize_matrix")
    ops.quantize.definition(w, found.name)
    if not fits(found, w.shape):
        raise ValueError(f"quantize_matrix: the blocks of {found.name} would run from one expert into the next.")
    if not w.isfinite().all():
        raise ValueError("quantize_matrix: the weights hold NaNs or Infs.")
    statistics = statistics and statistics.to(w.device)
    if importance is not None:
        importance = importance.to(w.device, torch.float32).expand(*w.shape[:-2], w.shape[-1])
    pieces = []
    for index in itertools.product(*map(range, w.shape[:-2])):
        own = None if importance is None else importance[index]
        pieces += _slabs(w[index].detach(), found, statistics and statistics[index], own)
    return joined(pieces, w.shape)


def fits(format: BlockFormat, shape: Sequence[int]) -> bool:
    if format.flat:
        return len(shape) == 2 or math.prod(shape[-2:]) % 64 == 0
    return shape[-1] % format.block_size == 0


def is_local(format: BlockFormat) -> bool:
    """Whether a block holds all that it needs, so that blocks can be packed apart from their matrix."""
    return not format.flat and not format.side_arrays


def nearest(w: Tensor, format: BlockFormat, importance: Tensor) -> QuantizedTensor:
    """`ref.quantize` of a float32 matrix."""

    def quantize(x: Tensor, weights: Tensor) -> QuantizedTensor:
        return in_jax(w.device, ref.quantize, x, format.name, importance=weights if format.takes_importance else None)

    if not is_local(format):
        return quantize(w, importance)
    run = GPU_RUN if is_shared(w.device) and w.numel() > SHORT_RUN else SHORT_RUN
    x, weights = (pad(each.flatten(), (0, -w.numel() % run)).view(-1, run) for each in (w, importance.expand_as(w)))
    data = torch.cat([quantize(*pair).arrays["data"] for pair in zip(x, weights)])
    size = w.numel() // format.block_size * format.block_bytes
    return QuantizedTensor.from_arrays({"data": data[:size]}, format.name, w.shape)


def _slabs(
    w: Tensor, format: BlockFormat, statistics: Statistics | None, importance: Tensor | None
) -> list[QuantizedTensor]:
    factored = factor(statistics) if statistics and takes_feedback(format) else None
    if importance is None and statistics:
        importance = factored.importance if factored else plain_importance(statistics)
    columns = torch.ones(w.shape[-1], device=w.device) if importance is None else importance

    def packed(slab: Tensor) -> QuantizedTensor:
        exact = slab.float()
        start = nearest(exact, format, columns)
        if factored is None:
            return start
        return in_jax(w.device, with_feedback, start, exact, factored.order.int(), factored.carry)

    if not format.separable_rows or format.reordered:
        return [packed(w)]
    on_cpu = min(CPU_SLAB, max(SHORT_RUN, cdiv(w.numel(), torch.get_num_threads())))
    return in_parallel(w.device, packed, w.chunk(cdiv(w.numel(), GPU_SLAB if is_shared(w.device) else on_cpu)))
