"""`save_pretrained` and `from_pretrained` for packed models. Importing this registers the method with transformers.

The folder holds the model's `state_dict`, in which each packed layer describes itself. `config.json` adds a version,
the ties, and the declarations of users' formats.
"""

import contextlib
import functools
import re
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.integrations.moe import ExpertsInterface
from transformers.quantizers import HfQuantizer, register_quantization_config, register_quantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from lowbit.formats import FORMATS
from lowbit.formats.builtin import BUILT_IN
from lowbit.formats.description import describe_format
from lowbit.formats.registry import register_described
from lowbit.nn import experts, models, surgery
from lowbit.nn.packed import DESCRIPTION, STATE_VERSION, PackedWeight, read_description
from lowbit.tensor import QuantizedTensor

METHOD = "lowbit"
FOLDER_VERSION = 1

ExpertsInterface.register(experts.IMPLEMENTATION, experts.experts_forward)


@register_quantization_config(METHOD)
class LowbitConfig(QuantizationConfigMixin):
    """`tied` names, for each layer that is saved without its arrays, the layer that has them."""

    def __init__(
        self,
        version: int = FOLDER_VERSION,
        tied: Mapping[str, str] | None = None,
        formats: Sequence[Any] = (),
        **_: Any,
    ) -> None:
        if version != FOLDER_VERSION:
            raise ValueError(f"The model is in version {version!r} of lowbit's format, but this lowbit reads only 1.")
        self.quant_method, self.version, self.tied = METHOD, version, dict(tied or {})
        self.formats = list(formats)


@register_quantizer(METHOD)
class LowbitQuantizer(HfQuantizer):
    requires_calibration = True  # transformers' word for a method that only loads what is already packed
    is_trainable = is_compileable = True

    def is_serializable(self) -> bool:
        return True

    def get_state_dict_and_metadata(self, model: Any) -> tuple[dict[str, Tensor], dict[str, str]]:
        state, tied, owners = model.state_dict(), {}, dict[int, str]()
        layers = models.named_layers(model)
        sources = {key.partition(".packed.")[0]: value for key, value in model.all_tied_weights_keys.items()}
        for name, layer in layers.items():
            owner = owners.setdefault(id(layer.packed.data), name)
            if layer.packed.data.is_meta and name in sources:  # offloading gives each layer a Parameter of its own
                owner = sources[name].partition(".packed.")[0]
            if owner != name:
                tied[name] = owner
                for array, _ in layer.packed.named_parameters():
                    del state[f"{name}.packed.{array}"]
            # Without lowbit, transformers only warns, and gives these layers random weights. A wrong shape stops it.
            state[_dense_key(model, name)] = torch.empty(0, dtype=model.dtype)
        vars(model.config).pop("quantization_config", None)
        if layers or getattr(model.get_output_embeddings(), "bias", None) is not None:  # see `_pack_skeleton`
            own = sorted({layer.packed.format for layer in layers.values()} - BUILT_IN)
            formats = [describe_format(FORMATS[name]) for name in own]
            model.config.quantization_config = LowbitConfig(tied=tied, formats=formats)
            model._weight_conversions = []  # they would give tensors the names and layouts of the original checkpoint
        return state, {}

    def update_weight_conversions(self, weight_conversions: Any, *_: Any, **__: Any) -> list[Any]:
        return []

    def _process_model_before_weight_loading(self, model: Any, checkpoint_files: Any = None, **_: Any) -> None:
        if not checkpoint_files:
            raise ValueError("from_pretrained: a lowbit model must be loaded from its folder.")
        for description in self.quantization_config.formats:
            register_described(description)
        with contextlib.ExitStack() as files:
            opened = [files.enter_context(safe_open(path, "pt")) for path in checkpoint_files]
            _pack_skeleton(model, _Checkpoint(opened, self.quantization_config.tied))
        models.adapt(model)
        # transformers fills a parameter that is not saved only if it is listed as tied.
        ties, owners = model.all_tied_weights_keys, dict[int, str]()
        for key, array in model.named_parameters(remove_duplicate=False):
            if ".packed." in key and (owner := owners.setdefault(id(array), key)) != key:
                ties[key] = owner
                ties.pop(owner, None)
        # A model's `_init_weights` may look this parameter up. It passes over a packed layer.
        for module in filter(_is_split, model.modules()):
            vars(module)["gate_up_proj"] = module.gate_proj

    def _process_model_after_weight_loading(self, model: Any, **_: Any) -> None:
        for module in filter(_is_split, model.modules()):
            del vars(module)["gate_up_proj"]
        model.is_quantized = False  # or `.half()` would be refused, and Trainer would take only peft's adapters

    def _dequantize(self, model: Any, dtype: torch.dtype | None = None) -> Any:
        return models.dequantize_model(model if dtype is None else model.to(dtype))


@functools.wraps(PreTrainedModel.save_pretrained)
def _save_pretrained(model: Any, *args: Any, **named: Any) -> Any:
    """A model has no quantizer yet if only a part of it was passed to `quantize_model`, or layers were set by hand."""
    if getattr(model, "hf_quantizer", None) is None and models.named_layers(model):
        models.adapt(model)
    return _save_pretrained.__wrapped__(model, *args, **named)


PreTrainedModel.save_pretrained = _save_pretrained


def _dense_key(model: nn.Module, name: str) -> str:
    """The parameter that a layer has taken the place of."""
    if isinstance(model.get_submodule(name), nn.Linear | nn.Embedding):
        return f"{name}.weight"
    parent, _, part = name.rpartition(".")
    is_half = part in ("gate_proj", "up_proj") and _is_split(model.get_submodule(parent))
    return f"{parent}.gate_up_proj" if is_half else name


def _is_split(module: Any) -> bool:
    """Whether packed experts have taken the place of the module's `gate_up_proj`."""
    return bool(experts.packed_experts(module)) and getattr(module, "has_gate", False)


class _Checkpoint:
    """Reads descriptions, shapes and dtypes, but no weights."""

    def __init__(self, files: list[Any], tied: Mapping[str, str]) -> None:
        self.files, self.tied = {key: file for file in files for key in file.keys()}, tied  # noqa: SIM118
        self.arrays: dict[str, list[str]] = {}
        for key in self.files:
            layer, is_packed, array = key.rpartition(".packed.")
            if is_packed:
                self.arrays.setdefault(layer, []).extend([] if array == DESCRIPTION else [array])
        self.weights: dict[str, PackedWeight] = {}

    def find(self, name: str, base_prefix: str) -> str | None:
        """The saved layer's name. A model with a head loads the folder of one without, and the other way round."""
        names = name, f"{base_prefix}.{name}", name.removeprefix(f"{base_prefix}.")
        return next((each for each in names if each in self.arrays), None)

    def weight(self, name: str) -> PackedWeight:
        """On the meta device."""
        name = self.tied.get(name, name)
        if name not in self.weights:
            key = f"{name}.packed.{DESCRIPTION}"
            saved = read_description(self.files[key].get_tensor(key) if key in self.files else None)
            if saved.get("version") != STATE_VERSION:
                raise ValueError(f"from_pretrained: {key} is missing, damaged, or from a later version of lowbit.")
            arrays = {array: self._empty(f"{name}.packed.{array}") for array in self.arrays[name]}
            if any(array.is_floating_point() for array in arrays.values()):
                raise ValueError(
                    f"from_pretrained, at {name}: an array was converted to floats, and has lost its bits."
                )
            for array in arrays.keys() & saved["float_dtypes"].keys():
                arrays[array] = arrays[array].view(getattr(torch, saved["float_dtypes"][array]))
            sizes = saved["block_size"], saved["nested_block_size"]
            try:
                w = QuantizedTensor.from_arrays(arrays, saved["format"], saved["shape"], *sizes)
            except (TypeError, ValueError) as error:
                raise ValueError(f"from_pretrained, at {name}: {error}") from None
            self.weights[name] = PackedWeight(w)
        return self.weights[name]

    def _empty(self, key: str) -> Tensor:
        stored = self.files[key].get_slice(key)
        return torch.empty(stored.get_shape(), dtype=stored[:0].dtype, device="meta")


def _pack_skeleton(model: Any, checkpoint: _Checkpoint) -> None:
    """Gives a model on the meta device the checkpoint's packed layers."""
    head, in_float32 = model.get_output_embeddings(), model._get_dtype_plan(model.config.dtype)
    for name, module in list(model.named_modules()):
        if module is head and getattr(head, "bias", 0) is None and f"{name}.bias" in checkpoint.files:
            head.bias = nn.Parameter(torch.empty_like(head.weight[:, 0]))  # a GGUF file may have one; no config can
        dense = surgery.dense_weights(module)
        saved = {part: checkpoint.find(surgery.layer_name(name, part), model.base_model_prefix) for part in dense}
        weights = {part: checkpoint.weight(found) for part, found in saved.items() if found}
        if not weights:
            continue
        if {part: w.shape for part, w in weights.items()} != {part: tuple(w.shape) for part, w in dense.items()}:
            shapes, wanted = ([list(w.shape) for w in each.values()] for each in (weights, dense))
            raise ValueError(f"from_pretrained: {name} holds weights of {shapes}, but the config makes them {wanted}.")
        surgery.pack(module.float() if models.keeps_float32(name, in_float32) else module, weights, None)

    layers, prefix = models.named_layers(model), model.base_model_prefix
    used = {checkpoint.find(name, prefix) for name in layers}
    for name, owner in checkpoint.tied.items():
        if name in used and owner not in used:
            raise ValueError(f"from_pretrained: {name} is saved as {owner}, which {type(model).__name__} lacks.")
    markers = {_dense_key(model, name).removeprefix(f"{prefix}.") for name in layers}
    # transformers tries every pattern on every key, so one pattern serves all the layers of a stack.
    ignored = (r"(^|\.)" + r"\d+".join(map(re.escape, re.split(r"\d+", marker))) + "$" for marker in markers)
    model._keys_to_ignore_on_load_unexpected = {*(model._keys_to_ignore_on_load_unexpected or ()), *ignored}
