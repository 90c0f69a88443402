import jax

from lowbit import ref
from lowbit.conformance import conform, runner, suite


def compiled():
    return len(jax.devices("cpu")[0].client.live_executables())


def test_compiled_references_are_freed_during_a_run_and_after_it(monkeypatch):
    jax.clear_caches()
    counts, before, conclude = [], compiled(), runner.conclude
    monkeypatch.setattr(runner, "conclude", lambda *arguments: counts.append(compiled()) or conclude(*arguments))
    monkeypatch.setattr(runner, "MOST_COMPILED", before + 2)
    monkeypatch.setattr(suite, "MOST_LEFT_COMPILED", before)
    assert conform(ref, "merge_attention", cases=8).passed
    assert before < max(counts) < before + 8
    assert compiled() == before
