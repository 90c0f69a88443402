"""Packs the layers of a model that is already loaded."""

from collections.abc import Hashable, Mapping
from fnmatch import fnmatchcase
from typing import Any, NamedTuple, TypeVar

from torch import Tensor, nn

from lowbit import ops
from lowbit.arrays import describe
from lowbit.formats import TABLE_FORMATS, find_format
from lowbit.nn import surgery
from lowbit.nn.backends import check_backend, kernels_for
from lowbit.nn.packed import PackedWeight
from lowbit.ops.quantize import KERNEL_FORMATS, SEARCHED_FORMATS

Model = TypeVar("Model", bound=nn.Module)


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
    """Replaces linear layers, embeddings and Qwen3's experts with packed ones, in place. An error changes nothing.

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
    layers = {
        name: found for name, module in model.named_modules(remove_duplicate=False) if (found := _dense(name, module))
    }
    if not layers or "" in layers:
        raise ValueError("quantize_model: the model holds no dense Linear, Embedding or experts below its top level.")
    weights = {name: weight for found in layers.values() for name, weight in found.items()}
    importance = {} if importance is None else importance
    if not isinstance(importance, Mapping):
        raise TypeError(f"quantize_model: importance is {describe(importance)}, but must map layer names to vectors.")
    if unknown := importance.keys() - dict(model.named_modules(remove_duplicate=False)).keys():
        raise ValueError(f"quantize_model: importance names {min(unknown)!r}, which is no layer of the model.")

    jobs = {
        name: _job(name, weights[name], chosen, importance.get(name), block_size, nested)
        for name, chosen in _formats(format, list(weights)).items()
    }
    if (block_size is not None or nested) and not any(job.format in TABLE_FORMATS for job in jobs.values()):
        raise ValueError("quantize_model: block_size and nested are for nf4, fp4 and int8, which no layer gets.")
    for name, found in layers.items():
        if 0 < len(found.keys() & jobs.keys()) < len(found):
            raise ValueError(f"quantize_model: the projections of {name} must be all packed or all dense.")

    packed: dict[Hashable, PackedWeight] = {}
    for job in jobs.values():
        if _identity(job) not in packed:
            packed[_identity(job)] = _pack(job, backend)
    twins = {
        name: surgery.packed_twin(model.get_submodule(name), [packed[_identity(jobs[part])] for part in found], backend)
        for name, found in layers.items()
        if found.keys() <= jobs.keys()
    }
    for name, twin in twins.items():
        model.set_submodule(name, twin)
    surgery.keep_rope_frequencies(model)
    surgery.avoid_fused_encoders(model)
    return model


def _dense(name: str, module: Any) -> dict[str, Tensor]:
    """The module's weights that can be packed, under the names that their layers will have."""
    if surgery.is_experts(module):
        weights = *module.gate_up_proj.chunk(2, dim=1), module.down_proj
        return {f"{name}.{projection}": weight for projection, weight in zip(surgery.PROJECTIONS, weights)}
    if surgery.is_conv1d(module):
        return {name: module.weight.T}
    return {name: module.weight} if surgery.is_linear(module) or surgery.is_embedding(module) else {}


def _formats(format: str | Mapping[str, str | None], names: list[str]) -> dict[str, str]:
    """Of the layers that are to be packed."""
    if not isinstance(format, Mapping):
        return dict.fromkeys(names, find_format(format, "quantize_model").name)
    chosen: dict[str, str | None] = {}
    for pattern, wanted in format.items():
        matches = [name for name in names if fnmatchcase(name, str(pattern))]
        if not matches:
            raise ValueError(f"quantize_model: {pattern!r} matches no dense layer. Names are like {names[-1]!r}.")
        chosen = dict.fromkeys(matches, None if wanted is None else find_format(wanted, "quantize_model").name) | chosen
    return {name: found for name in names if (found := chosen.get(name))}


def _job(
    name: str, weight: Tensor, format: str, importance: Tensor | None, block_size: int | None, nested: bool
) -> _Job:
    if weight.is_meta:
        raise ValueError(f"quantize_model: the weight of {name} is on the meta device, so it has no values.")
    has_table = format in TABLE_FORMATS
    options: dict[str, Any] = {
        "block_size": block_size if has_table else None,
        "nested": nested and has_table,
        "code": None,
        "importance": importance if format in SEARCHED_FORMATS else None,
    }
    try:
        ops.quantize.definition(weight, format, **options)
    except (TypeError, ValueError) as error:
        raise type(error)(f"quantize_model, at {name}: {error}") from None
    return _Job(weight, format, options)


def _identity(job: _Job) -> Hashable:
    """Equal for tied weights, even when each is a view made by `_dense`."""
    return job.weight.device, job.weight.data_ptr(), job.weight.shape, job.weight.stride(), job.format


def _pack(job: _Job, backend: str | None) -> PackedWeight:
    if job.format in KERNEL_FORMATS:
        quantize = kernels_for(job.weight, backend).quantize
    else:
        from lowbit import ref  # late, since it brings in JAX

        quantize = ref.quantize
    return PackedWeight(quantize(job.weight.detach(), job.format, **job.options).to(job.weight.device))
