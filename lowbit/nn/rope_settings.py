"""A GGUF file's RoPE, as the `rope_parameters` of a transformers config, which is all that a saved model keeps."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from lowbit.nn.metadata import Metadata
from lowbit.rope import rope_frequencies


@dataclass(frozen=True)
class Rope:
    """llama.cpp's RoPE. It ignores the `yarn_attn_factor`, `yarn_beta_*` and `yarn_ext_factor` keys of these models.

    Attributes:
        scaling: "none", "linear" or "yarn", by `factor`.
        original_context: YaRN's.
        magnitude: Multiplies cos and sin, on top of YaRN's own factor.
    """

    base: float
    scaling: str
    factor: float
    original_context: int
    magnitude: float

    @classmethod
    def read(cls, metadata: Metadata) -> "Rope":
        scaling = metadata.text("rope.scaling.type", "linear")
        if scaling not in ("none", "linear", "yarn"):
            raise metadata.error(f"the RoPE scaling is {scaling!r:.100}, but must be none, linear or yarn.")
        factor = metadata.number("rope.scaling.factor", metadata.number("rope.scale_linear", 0)) or 1.0
        if scaling == "yarn" and factor < 1:
            raise metadata.wrong("rope.scaling.factor", "at least 1 for YaRN")
        context = metadata.integer("rope.scaling.original_context_length", 0) or metadata.integer("context_length")
        base = metadata.number("rope.freq_base", 10000, above=1)
        return cls(base, scaling, factor, context, metadata.number("rope.scaling.attn_factor", 1, above=0))

    def parameters(self, head_dim: int, divisors: np.ndarray | None = None) -> dict[str, Any]:
        """`divisors` is the `rope_freqs` tensor, with one for each frequency."""
        named: dict[str, Any] = {"rope_type": "default", "rope_theta": self.base}
        magnitude = self.magnitude
        if self.scaling != "none" and self.factor != 1:
            named |= {"rope_type": self.scaling, "factor": self.factor}
        if named["rope_type"] == "yarn":
            named["original_max_position_embeddings"] = self.original_context
            magnitude *= 1 + 0.1 * math.log(self.factor)
        if divisors is None and self.magnitude == 1:
            return named
        slowdown = self._slowdown(head_dim, named) * (1 if divisors is None else divisors)
        if magnitude == 1 and (llama3 := self._as_llama3(head_dim, slowdown)):
            return llama3
        # LongRoPE is the one type that takes any frequencies and magnitude. With equal lists, length plays no part.
        return {
            "rope_type": "longrope",
            "rope_theta": self.base,
            "short_factor": slowdown.tolist(),
            "long_factor": slowdown.tolist(),
            "factor": 1.0,
            "attention_factor": magnitude,
            "original_max_position_embeddings": self.original_context,
        }

    def _slowdown(self, head_dim: int, scaling: dict[str, Any]) -> np.ndarray:
        return rope_frequencies(head_dim, self.base) / rope_frequencies(head_dim, self.base, scaling=scaling)

    def _as_llama3(self, head_dim: int, slowdown: np.ndarray) -> dict[str, Any] | None:
        """The converter stores only the result of Llama 3.1's rule. This finds the settings again."""
        rule = {"rope_type": "llama3", "rope_theta": self.base, "factor": float(slowdown.max())}
        rule |= {"low_freq_factor": 1.0, "high_freq_factor": 4.0}
        for power in range(self.original_context.bit_length()):
            candidate = rule | {"original_max_position_embeddings": 2**power}
            if np.allclose(self._slowdown(head_dim, candidate), slowdown, rtol=1e-5, atol=0):
                return candidate
        return None
