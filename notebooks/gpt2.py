"""The real weights and the text that the notebooks share. GPT-2's widths divide by 256, so every format fits it."""

import copy
from collections.abc import Iterable, Mapping
from pydoc_data.topics import topics

import numpy as np
import torch
import transformers

import lowbit.nn

transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()


def load(name: str) -> transformers.GPT2LMHeadModel:
    return transformers.GPT2LMHeadModel.from_pretrained(name, dtype=torch.float32)


def matrices(model: transformers.GPT2LMHeadModel, layers: Iterable[int]) -> dict[str, np.ndarray]:
    """The attention and MLP weights of these layers, turned to `[out_features, in_features]`."""
    named = (pair for layer in layers for pair in model.transformer.h[layer].named_parameters(f"transformer.h.{layer}"))
    return {name: weight.detach().numpy().T for name, weight in named if weight.ndim == 2}


def score(model: transformers.GPT2LMHeadModel, changed: Mapping[str, np.ndarray], tokens: int) -> lowbit.nn.Comparison:
    """Compares the model with a copy that has these matrices, on prose from Python's language reference."""
    twin = copy.deepcopy(model)
    for name, matrix in changed.items():
        twin.get_parameter(name).detach().numpy()[:] = matrix.T
    text = " ".join(" ".join(topics[topic] for topic in ("objects", "execmodel", "types")).split())
    ids = transformers.AutoTokenizer.from_pretrained(model.name_or_path)(text, return_tensors="pt").input_ids
    return lowbit.nn.compare(twin, model, ids[0, :tokens], context=256)
