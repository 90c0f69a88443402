import contextlib
import importlib

import pytest
import torch


@pytest.fixture
def cpu_as_gpu(monkeypatch):
    """Runs the CUDA suites on tiny shapes through the interpreter. Every call takes 1 µs, and nothing is compiled."""
    names = ("linear", "experts", "dequantize", "router", "rope", "attention", "floors", "weights", "any_op")
    modules = {
        name: importlib.import_module(f"lowbit.bench.{name}") for name in (*names, "cache", "ops", "jax", "models")
    }
    attention = modules["attention"]
    everywhere = {
        "DEVICE": "cpu",
        "copies_for": lambda nbytes: 1,
        "device_us": lambda call, inputs, calls=1: (call(inputs[0]), 1.0)[1],
        "wall_us": lambda call, *_, **__: (call(), 1.0)[1],
        "host_us": lambda call, calls=1: (call(), 1.0)[1],
    }
    for module in modules.values():
        for name in everywhere.keys() & vars(module):
            monkeypatch.setattr(module, name, everywhere[name])
    small = [
        problem._replace(batch=1, q_len=min(problem.q_len, 24), kv_len=24, heads=2, kv_heads=1, dim=16)
        for problem in attention.PROBLEMS
    ]
    sizes = {
        "linear": {"SHAPES": [(8, 256)]},
        "dequantize": {"SHAPES": [(8, 256)]},
        "experts": {"SHAPES": [(4, 256)], "N_EXPERTS": 4, "TOP_K": 2},
        "router": {"SHAPES": [(1, 8, 2)]},
        "rope": {"TAIL_SHAPE": (1, 16, 8), "NORM_SHAPES": [(1, 16, 16)]},
        "attention": {"PROBLEMS": list(dict.fromkeys(small)), "sdpa_kernel": lambda _: contextlib.nullcontext()},
        "cache": {"TOKENS": 64, "HEADS": 1, "KV_HEADS": 1, "SHAPES": [(1, 128), (1, 64), (1, 256)]},
        "ops": {"LAYERS": 1},
        "models": {"SHORT_PROMPT": 2, "TOKENS": 2, "NEW_TOKENS": 1},
        "floors": {"LONG_READ_BYTES": 64, "LARGE_MATRIX_SIZE": 8},
    }
    for name, values in sizes.items():
        for key, value in values.items():
            monkeypatch.setattr(modules[name], key, value)
    monkeypatch.setattr(torch, "compile", lambda function, **_: function)
