"""Packs the layers of a model that is already loaded."""

from collections.abc import Hashable, Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from lowbit import ops, ref
from lowbit.arrays import cdiv, describe
from lowbit.formats import FORMATS, find_format
from lowbit.nn import reference, surgery
from lowbit.nn.backends import check_backend, kernels_for
from lowbit.nn.models import Model, adapt
from lowbit.nn.packed import PackedWeight
from lowbit.ops.quantize import has_quantize_kernel
from lowbit.tensor import QuantizedTensor

SLAB_WEIGHTS = 2**24  # a multiple of every block size


class _Layer(NamedTuple):
    module: nn.Module
    part: str  # its name within the module
    weight: Tensor


class _Job(NamedTuple):
    weight: Tensor
    format: str
    options: dict[str, Any]  # of `quantize`


def quantize_model(
    model: Model,
    format: str | Mapping[str, str | None],
    *,
    importance: Mapping[str, Tensor] | None = None,
    block_size: int | None = None,
    nested: bool = False,
    backend: str | None = None,
) -> Model:
    """Packs linear layers, embeddings and transformers' experts, in place. An error changes nothing.

    Args:
        model: Any torch module that holds such layers. Tied weights stay tied when they get the same format.
        format: One format, or formats by layer name. Names may hold wildcards, and the first that matches counts. A
            layer stays dense if none matches, or if its format is None.
        importance: From `collect_importance`, for the layers whose format is a K or IQ4 one.
        block_size: For the layers in nf4, fp4 or int8.
        nested: Likewise.
        backend: "triton" or "metal". By default the device decides.
    """
    check_backend("quantize_model", backend)
    if not isinstance(model, nn.Module):
        raise TypeError(f"quantize_model: model is {describe(model)}, but must be a torch module.")
    modules = dict(model.named_modules(remove_duplicate=False))
    layers = {
        surgery.layer_name(name, part): _Layer(module, part, weight)
        for name, module in modules.items()
        for part, weight in surgery.dense_weights(module).items()
    }
    if not layers:
        raise ValueError("quantize_model: the model holds no dense Linear, Embedding or experts.")
    importance = {} if importance is None else importance
    if not isinstance(importance, Mapping):
        raise TypeError(f"quantize_model: importance is {describe(importance)}, but must map layer names to vectors.")
    if unknown := importance.keys() - modules.keys():
        raise ValueError(f"quantize_model: importance names {min(unknown)!r}, which is no layer of the model.")

    jobs = {
        name: _job(name, layers[name], chosen, importance.get(name), block_size, nested)
        for name, chosen in _formats(format, list(layers)).items()
    }
    if (block_size is not None or nested) and not any(FORMATS[job.format].flat for job in jobs.values()):
        raise ValueError("quantize_model: block_size and nested are for nf4, fp4 and int8, which no layer gets.")
    plans: dict[nn.Module, dict[str, _Job]] = {}
    for name, job in jobs.items():
        planned = plans.setdefault(layers[name].module, {}).setdefault(layers[name].part, job)
        if planned.format != job.format:
            raise ValueError(f"quantize_model: {name} has another name too, and the two get different formats.")
    for name, layer in layers.items():
        if layer.module in plans and name not in jobs:
            raise ValueError(
                f"quantize_model: {name} is left dense, but the projections of experts, like the names of one layer, "
                "must be all packed or all dense."
            )

    packed: dict[Hashable, PackedWeight] = {}
    for job in jobs.values():
        if _identity(job) not in packed:
            packed[_identity(job)] = _pack(job, backend)
    for module, parts in plans.items():
        surgery.pack(module, {part: packed[_identity(job)] for part, job in parts.items()}, backend)
    adapt(model)
    return model


def _formats(format: str | Mapping[str, str | None], names: list[str]) -> dict[str, str]:
    """Of the layers that are to be packed."""
    if not isinstance(format, Mapping):
        return dict.fromkeys(names, find_format(format, "quantize_model").name)
    chosen: dict[str, str | None] = {}
    for pattern, wanted in format.items():
        matches = [name for name in names if fnmatchcase(name, str(pattern))]
        if not matches:
            raise ValueError(
                f"quantize_model: {pattern!r} matches no dense layer that can be packed. Names are like {names[-1]!r}."
            )
        chosen = dict.fromkeys(matches, None if wanted is None else find_format(wanted, "quantize_model").name) | chosen
    return {name: found for name in names if (found := chosen.get(name))}


def _job(
    name: str, layer: _Layer, format: str, importance: Tensor | None, block_size: int | None, nested: bool
) -> _Job:
    if reason := surgery.obstacle(layer.module):
        raise ValueError(f"quantize_model: {name} cannot be packed: {reason}. Give it None to leave it dense.")
    has_table = FORMATS[format].flat
    options: dict[str, Any] = {
        "block_size": block_size if has_table else None,
        "nested": nested and has_table,
        "code": None,
        "importance": importance if FORMATS[format].takes_importance else None,
    }
    try:
        ops.quantize.definition(layer.weight, format, **options)
    except (TypeError, ValueError) as error:
        raise type(error)(f"quantize_model, at {name}: {error}") from None
    return _Job(layer.weight, format, options)


def _identity(job: _Job) -> Hashable:
    """Equal for tied weights, even when each is a view made by `dense_weights`."""
    return job.weight.device, job.weight.data_ptr(), job.weight.shape, job.weight.stride(), job.format


def _pack(job: _Job, backend: str | None) -> PackedWeight:
    weight, kernels = job.weight.detach(), kernels_for(job.weight, backend)
    if kernels is not reference and has_quantize_kernel(FORMATS[job.format]) and job.options["importance"] is None:
        return PackedWeight(kernels.quantize(weight, job.format, **job.options))
    return PackedWeight(joined([_by_reference(slab, job) for slab in _slabs(weight, job)], weight.shape))


def _slabs(weight: Tensor, job: _Job) -> Sequence[Tensor]:
    """The reference needs up to 30 bytes for each weight, so it gets a slab at a time where that changes nothing."""
    found = FORMATS[job.format]
    if weight.numel() <= SLAB_WEIGHTS or job.options["nested"] or found.reordered:
        return [weight]
    if found.flat:
        return weight.flatten().split(SLAB_WEIGHTS)
    return weight.flatten(0, -2).split(cdiv(SLAB_WEIGHTS, weight.shape[-1])) if found.separable_rows else [weight]


def _by_reference(weight: Tensor, job: _Job) -> QuantizedTensor:
    if weight.is_cpu:
        return reference.on_cpu(ref.quantize, weight, job.format, **job.options)
    return ref.quantize(weight, job.format, **job.options).to(weight.device)


def joined(pieces: Sequence[QuantizedTensor], shape: Sequence[int]) -> QuantizedTensor:
    """A tensor from its consecutive parts, each of which was quantised by itself."""
    first = pieces[0]
    if len(pieces) == 1 and first.shape == tuple(shape):
        return first
    arrays = {name: torch.cat([piece.arrays[name].flatten() for piece in pieces]) for name in first.arrays}
    arrays |= {"code": first.arrays["code"]} if first.declaration.has_own_code else {}
    return QuantizedTensor.from_arrays(arrays, first.format, shape, first.block_size)
