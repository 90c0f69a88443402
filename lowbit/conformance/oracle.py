"""Evaluates the references on the CPU, for the values that the suite expects."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

# Most shapes are compiled for one call on small arrays, so compiling quickly matters more than running quickly.
_QUICK_COMPILE: dict[str, Any] = {"xla_backend_optimization_level": 0, "xla_cpu_parallel_codegen_split_count": 1}
if jax.__version_info__ < (0, 11):
    _QUICK_COMPILE["xla_cpu_use_fusion_emitters"] = False
QUICK_XLA_FLAGS = " ".join(f"--{name}={str(value).lower()}" for name, value in _QUICK_COMPILE.items())


def evaluate(function: Callable[..., Any], *arrays: Any, **static: Any) -> Any:
    """Call a reference or its formula with 64-bit types enabled, and give NumPy arrays back.

    `arrays` are traced, so widen the floats first, and `static` values must be hashable.
    """
    with jax.enable_x64(True), jax.default_device(jax.devices("cpu")[0]):
        return jax.tree.map(np.asarray, _jitted(function, tuple(static))(*arrays, **static))


def limit_compiled(most: int) -> None:
    """Empties JAX's caches once they hold more than `most` programs. Each takes megabytes, and few run twice."""
    if len(jax.devices("cpu")[0].client.live_executables()) > most:
        jax.clear_caches()


def widen(array: np.ndarray) -> np.ndarray:
    """To float64 in NumPy, because JAX would flush subnormals on the way."""
    with np.errstate(invalid="ignore"):  # signalling NaNs
        return array.astype(np.float64)


@functools.cache
def _jitted(function: Callable[..., Any], static_names: tuple[str, ...]) -> Callable[..., Any]:
    return jax.jit(function, static_argnames=static_names, compiler_options=_QUICK_COMPILE)
