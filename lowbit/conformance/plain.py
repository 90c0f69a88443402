"""Inputs as an ordinary test or benchmark draws them: normal values, round sizes, contiguous memory."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from lowbit import ref
from lowbit.conformance.draw import Draw
from lowbit.conformance.oracle import evaluate
from lowbit.formats import FORMATS
from lowbit.tensor import QuantizedTensor


@dataclass(frozen=True)
class Plain:
    """What an op's `plain` function builds its call from.

    Attributes:
        dtype: That of the activations.
        rows: The length of their first axis: tokens, or sequences.
        shape: `(n, k)` of a weight matrix.
        options: Whether to turn on what is off by default, such as a bias.
        timed: For a benchmark, a function that makes weights of a format and shape on the GPU.
    """

    draw: Draw
    dtype: np.dtype
    rows: int
    shape: tuple[int, int]
    options: bool = False
    timed: Callable[[str, tuple[int, ...]], QuantizedTensor] | None = None

    def size(self, checked: int, timed: int) -> int:
        """A size that is small in a check, and a model's in a benchmark."""
        return timed if self.timed else checked

    def normal(self, *shape: int, dtype: DTypeLike | None = None) -> np.ndarray:
        return self.draw.floats(shape, self.dtype if dtype is None else dtype, texture="normal")

    @property
    def format_options(self) -> dict[str, Any]:
        """The keywords of `quantize`."""
        format = self.draw.format
        return {"format": format, **({"nested": True} if self.options and FORMATS[format].flat else {})}

    def weights(self, *shape: int) -> QuantizedTensor:
        """Scaled so that a product with normal values is of about their size."""
        if self.timed:
            return self.timed(self.draw.format, shape)
        return evaluate(ref.quantize, shape[-1] ** -0.5 * self.normal(*shape, dtype=np.float32), **self.format_options)
