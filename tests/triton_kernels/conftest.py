import pytest

from lowbit.caches import clear_caches


@pytest.fixture(autouse=True)
def fresh_plans():
    """A test may patch a planner, which a cached plan would ignore or outlive."""
    clear_caches()
    yield
    clear_caches()


@pytest.fixture
def steps(monkeypatch):
    """Calls are planned as usual, but their steps are collected here and not run."""
    from lowbit.triton_kernels.runtime.torch_executor import TorchPlan

    collected = []
    monkeypatch.setattr(TorchPlan, "_prepare_step", lambda _, step: lambda *_: collected.append(step))
    return collected
