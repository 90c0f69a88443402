"""The card and the versions behind a report."""

import platform
from importlib import metadata

import torch

_PACKAGES = ("lowbit", "torch", "triton", "jax", "numpy", "bitsandbytes")


def environment() -> dict[str, str]:
    installed = {name: found.version for name in _PACKAGES for found in metadata.distributions(name=name)}
    card = {"card": torch.cuda.get_device_name(), "cuda": str(torch.version.cuda)} if torch.cuda.is_available() else {}
    return {**card, "python": platform.python_version(), "machine": platform.machine(), **installed}
