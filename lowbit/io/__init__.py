"""GGUF files and bitsandbytes checkpoints."""

from lowbit.io.bitsandbytes_reader import load_bitsandbytes
from lowbit.io.gguf_reader import load_gguf
from lowbit.io.gguf_writer import save_gguf
from lowbit.io.weights import Entry, Weights

__all__ = ["Entry", "Weights", "load_bitsandbytes", "load_gguf", "save_gguf"]
