"""`scripts/tune_tiles.py` on the CPU, with a stand-in for the timer."""

import importlib
import json
import shutil
from pathlib import Path

import pytest
import torch

from lowbit.bench.compile_ahead import empty_on_cpu
from lowbit.triton_kernels.launch import H100, compile_only
from lowbit.triton_kernels.tuning import path_for, tiles_for

NAME = "cuda_cores, tokens 1, short k"
TILES = tiles_for(90)
PRESENT = TILES[NAME]


@pytest.fixture
def script(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "scripts")
    script = importlib.import_module("tune_tiles")
    monkeypatch.setattr(script, "DEVICE", "cpu")
    return script


def test_every_case_launches_with_the_candidate_of_its_own_row(script, steps):
    for_other_cards = {name for name in TILES if "without wgmma" in name or name.startswith("tiled")}
    for_other_cards.add("few_rows, columns 16")
    assert TILES.keys() - script.TRIALS.keys() == for_other_cards
    for name, trial in script.TRIALS.items():
        assert list(trial.choices) == list(TILES[name])
        for case in trial.cases:
            inputs, seen = list(map(empty_on_cpu, case.inputs("meta"))), set()
            for tile in script.candidates(name):
                steps.clear()
                with compile_only(H100):
                    script.call_with(name, tile, case.op, *inputs)
                seen.add(repr([step.constants for step in steps]))
            assert len(seen) > 1, (name, case)


@pytest.fixture
def tune(script, monkeypatch, tmp_path):
    """Tunes one row on a tiny matrix, given the time of each tile, and gives the table that was written."""
    trial = script.Trial(script.linears("q4_k", [(8, 256)], 1), {"rows": (2, 8), "threads": (32,)})
    monkeypatch.setitem(script.TRIALS, NAME, trial)
    monkeypatch.setattr(script, "copies_for", lambda nbytes: 2)
    monkeypatch.setattr(script, "compile_ahead", lambda gpu, batches: None)
    path = Path(shutil.copy(path_for(90), tmp_path))

    def run(*microseconds):
        times = iter(microseconds)
        monkeypatch.setattr(script, "device_us", lambda call, sets, calls: (call(sets[-1]), next(times))[1])
        script.tune([NAME], path)
        return path

    return run


def test_the_quickest_tile_is_written_and_the_other_rows_stay(script, tune):
    times = [10.0] * (len(script.candidates(NAME)) - 1) + [5.0]
    assert json.loads(tune(*times).read_text()) == TILES | {NAME: script.candidates(NAME)[-1]}


def test_a_gain_within_the_noise_leaves_the_file_as_it_was(tune):
    assert tune(10.0, 9.9, 9.8).read_bytes() == path_for(90).read_bytes()


def test_a_tile_with_a_wrong_result_is_not_chosen(script, tune, monkeypatch, capsys):
    real = script.call_with

    def call_with(name, tile, *call):
        return real(name, tile, *call) if tile == PRESENT else torch.zeros(1, 8)

    monkeypatch.setattr(script, "call_with", call_with)
    assert json.loads(tune(10.0, 1.0, 1.0).read_text()) == TILES
    assert "gave a wrong result" in capsys.readouterr().out
