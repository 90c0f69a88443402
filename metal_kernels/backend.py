"""Registers the launchers under `torch.ops.lowbit_metal`."""

from lowbit.frameworks.torch_backend import TorchBackend

BACKEND = TorchBackend("lowbit_metal", ("mps", "cpu"))
register = BACKEND.register
