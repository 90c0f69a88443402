"""The benchmarks behind `lowbit bench`."""

import importlib
from collections.abc import Iterator

from lowbit.bench.results import Options, Row

# Each is a module of this package with `run(options)`, and DEVICE, the kind of GPU that it needs.
SUITES = ("linear", "experts", "dequantize", "router", "rope", "attention", "decode", "metal")

__all__: list[str] = []


def device_of(suite: str) -> str:
    return importlib.import_module(f"lowbit.bench.{suite}").DEVICE


def run_suite(suite: str, options: Options) -> Iterator[Row]:
    return importlib.import_module(f"lowbit.bench.{suite}").run(options)
