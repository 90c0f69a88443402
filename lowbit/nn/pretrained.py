"""A packed transformers model and its tokenizer, from a checkpoint of any kind, on disk or on the Hugging Face Hub."""

import glob
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from lowbit.io import load_gguf
from lowbit.io.checkpoints import is_safetensors
from lowbit.nn.checkpoint_file import CheckpointFile
from lowbit.nn.gguf.model_file import ModelFile
from lowbit.nn.gguf.tokenizer import build_tokenizer
from lowbit.nn.gguf.tokenizer_keys import pretrained_tokenizer
from lowbit.nn.loading import Device, Options, load_model
from lowbit.nn.models import named_layers

_HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
_CHECKPOINT_FILES = ["*config.json", "model*.safetensors", "model.safetensors.index.json"]


def from_pretrained(
    path_or_hub_id: str | os.PathLike[str],
    *,
    gguf_file: str | None = None,
    revision: str | None = None,
    device: Device | None = None,
    dtype: torch.dtype | None = None,
    backend: str | None = None,
    attn_implementation: str | None = None,
    device_map: Device | Mapping[str, Device] | None = None,
    max_memory: Mapping[int | str, int | str] | None = None,
    offload_folder: str | os.PathLike[str] | None = None,
) -> Any:
    """The model in eval mode, from anything that `lowbit.load` reads. What is stored packed is never expanded.

    Activations and the KV cache stay in `dtype`, so a checkpoint's scales for quantising them are not used. No code of
    a repository is run. The arguments from `device` on are those of `from_gguf`.

    Args:
        path_or_hub_id: A checkpoint's folder, a GGUF file, or the id of a repository on the Hub.
        gguf_file: A GGUF file in that folder or repository. Only it is downloaded, with its other parts if it is split.
        revision: A branch, tag or commit of the repository.
        dtype: By default the checkpoint's, or float32 for a GGUF file.
    """
    options = Options(
        "from_pretrained",
        device,
        dtype or torch.float32,
        backend,
        attn_implementation,
        device_map,
        max_memory,
        offload_folder,
    )
    path = _locate(path_or_hub_id, gguf_file, revision)
    if (
        gguf_file is None
        and path.is_dir()
        and not ((path / "config.json").is_file() and any(path.glob("*.safetensors")))
    ):
        advice = "For GGUF, pass gguf_file."
        if (path / "adapter_config.json").is_file():
            advice = "It holds adapters: load their base model, and pass both to peft.PeftModel.from_pretrained."
        raise FileNotFoundError(f"{path_or_hub_id}: it lacks config.json or safetensors files. {advice}")
    if not is_safetensors(path):
        return load_model(ModelFile(path), options)
    file = CheckpointFile(path)
    if dtype is None and file.config.dtype in (torch.float16, torch.bfloat16):
        options.dtype = file.config.dtype
    model = _load_own(file, options) if file.is_own else load_model(file, options)
    if revision is None and not Path(path_or_hub_id).exists():  # its tokenizer was not downloaded, and is found by id
        model.config.name_or_path = str(path_or_hub_id)
    return model


def load_tokenizer(path: str | os.PathLike[str], *, gguf_file: str | None = None, revision: str | None = None) -> Any:
    """The tokenizer of what `from_pretrained` loads with these arguments. It pads on the left, as `generate` needs.

    That of a GGUF file gives llama.cpp's ids, and any other follows the checkpoint's tokenizer.json.

    Raises:
        ValueError: There is no tokenizer, a damaged one, or one of a kind that lowbit lacks.
    """
    if gguf_file is None and _is_hub_id(path):
        tokenizer = pretrained_tokenizer(path, revision)
    elif is_safetensors(found := _locate(path, gguf_file, revision)):
        tokenizer = pretrained_tokenizer(found if found.is_dir() else found.parent)
    else:
        return build_tokenizer(load_gguf(found))
    tokenizer.padding_side = "left"
    return tokenizer


def _is_hub_id(name: str | os.PathLike[str]) -> bool:
    is_path = Path(name).exists() or Path(name).suffix.lower() == ".gguf"
    return isinstance(name, str) and bool(_HUB_ID.fullmatch(name)) and not is_path


def _locate(path_or_hub_id: str | os.PathLike[str], gguf_file: str | None, revision: str | None) -> Path:
    path = Path(path_or_hub_id)
    if _is_hub_id(path_or_hub_id):
        from huggingface_hub import snapshot_download

        parts = re.sub(r"-\d{5}(?=-of-\d{5}\.gguf$)", "-?????", glob.escape(gguf_file or ""))
        path = Path(
            snapshot_download(str(path_or_hub_id), revision=revision, allow_patterns=parts or _CHECKPOINT_FILES)
        )
    elif revision is not None:
        raise ValueError(f"revision is for a repository on the Hub, but {path} is a path.")
    if not (path / (gguf_file or "")).exists():
        cause = f"it has no file {gguf_file!r}" if path.exists() else "there is no such file or folder"
        raise FileNotFoundError(f"{path_or_hub_id}: {cause}.")
    return path / (gguf_file or "")


def _load_own(file: CheckpointFile, options: Options) -> Any:
    """transformers reads these itself, through `saving.py`."""
    model = file.model_class.from_pretrained(
        file.folder,
        dtype=options.dtype,
        attn_implementation=options.attn_implementation,
        device_map=options.device if options.device_map is None else options.device_map,
        max_memory=options.max_memory,
        offload_folder=options.offload_folder,
    )
    for layer in named_layers(model).values():
        layer.backend = options.backend
    return model
