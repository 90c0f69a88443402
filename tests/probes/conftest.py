import pytest


@pytest.fixture
def kernels(backend):
    if backend.device is None:
        pytest.skip("JAX arrays have no out= and move between devices by themselves")
    return backend
