"""What `save_pretrained` writes for a packed model. docs/reference/packed_models.md describes it."""

import functools
from collections.abc import Iterator
from typing import Any

from lowbit.formats.registry import register_described
from lowbit.io.safetensors_files import json_object
from lowbit.io.schemes.layer import Checkpoint, Layer
from lowbit.tensor import QuantizedTensor

_DESCRIPTION = ".packed._extra_state"


def layers(checkpoint: Checkpoint) -> Iterator[Layer]:
    """As in transformers' checkpoints, a weight that is tied to another is left out."""
    checkpoint.require("version of lowbit's format", checkpoint.settings.get("version"), 1)
    for description in checkpoint.settings.get("formats") or ():
        register_described(description)
    for layer in checkpoint.having(_DESCRIPTION):
        layer.need(_DESCRIPTION)
        saved = json_object(layer.read(_DESCRIPTION).tobytes(), str(layer.error("in its description")))
        keys = [key for key in checkpoint.stored if key.startswith(f"{layer.prefix}.packed.") and key not in layer.used]
        arrays = {key.rpartition(".")[2]: layer.need(key.removeprefix(layer.prefix)) for key in keys}
        if saved.get("version") != 2 or not isinstance(saved.get("shape"), list):
            raise layer.error("has a description that is damaged, or from a later version of lowbit.")
        if arrays:
            nbytes = sum(entry.nbytes or 0 for entry in arrays.values())
            yield layer.gives(
                str(saved.get("format")), saved["shape"], functools.partial(_load, layer, saved, [*arrays]), nbytes
            )


def is_bookkeeping(name: str, shape: tuple[int, ...]) -> bool:
    """The description of a tied layer, or the empty tensor in the place of a dense weight."""
    return name.endswith(_DESCRIPTION) or shape == (0,)


def _load(layer: Layer, saved: dict[str, Any], names: list[str]) -> QuantizedTensor:
    arrays = {name: layer.read(f".packed.{name}") for name in names}
    try:
        arrays |= {name: arrays[name].view(dtype) for name, dtype in dict(saved["float_dtypes"]).items()}
        sizes = saved["block_size"], saved["nested_block_size"]
        return QuantizedTensor.from_arrays(arrays, saved["format"], saved["shape"], *sizes)
    except (KeyError, TypeError, ValueError) as error:
        raise layer.error(f"does not match its description: {error}") from None
