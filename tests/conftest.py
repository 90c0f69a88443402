import os

import pytest
from hypothesis import settings

# JAX would otherwise take most of a GPU's memory from torch.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

settings.register_profile("seeded", derandomize=True, database=None, deadline=None, max_examples=100)
settings.load_profile("seeded")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs an NVIDIA GPU")


@pytest.fixture(scope="session")
def device():
    """Where the Triton kernels run: compiled on a GPU when there is one, otherwise interpreted."""
    import torch

    return "cuda" if torch.cuda.is_available() else "cpu"
