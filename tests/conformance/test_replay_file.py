import json
from dataclasses import replace

import numpy as np
import pytest
from typer.testing import CliRunner

from lowbit.cli import app
from lowbit.conformance import replay_file
from lowbit.conformance.case import Tiling, draw_case
from lowbit.conformance.ops import OPS
from lowbit.conformance.profiles import profile_cases
from lowbit.conformance.replay_file import Saved, load, save


@pytest.fixture
def path(tmp_path):
    save(tmp_path / "case.npz", Saved(draw_case(OPS["linear"], "nf4", 0, 0), "ref", 0))
    return tmp_path / "case.npz"


@pytest.mark.parametrize("op", OPS)
def test_a_case_comes_back_as_it_was(op, path):
    for recipe in profile_cases("quick", [op], ["q5_k", "nf4", ""], 0, 3):
        case = replace(recipe(), tiling=Tiling(tuple(recipe().arguments)[:1], 3, 0))
        save(path, Saved(case, "metal", 7))
        loaded, backend, seed = load(path)
        assert (loaded.digest(), loaded.tiling, backend, seed) == (case.digest(), case.tiling, "metal", 7)
    with np.load(path, allow_pickle=False) as archive:
        assert {archive[name].dtype.name for name in archive} == {"uint8"}


def test_version_1_stays_readable(path):
    """This is what users have saved, so it must never change."""
    w = {"format": "q8_0", "shape": [1, 32], "block_size": 32, "nested_block_size": None}
    w["arrays"] = {"data": {"array": "array0", "dtype": "uint8", "shape": [1, 34]}}
    case = {"op": "dequantize", "format": "q8_0", "label": "case 0", "layouts": {"w": "padded"}, "out": None}
    case |= {"repeat": True, "gpu_only": False, "graph": False, "tiling": None}
    case["arguments"] = {"w": {"weights": w}, "out_dtype": {"dtype": "bfloat16"}}
    header = {"kind": "lowbit replay", "version": 1, "backend": "metal", "seed": 3, "case": case}
    np.savez(path, header=np.frombuffer(json.dumps(header).encode(), np.uint8), array0=np.arange(34, dtype=np.uint8))
    loaded, backend, seed = load(path)
    assert (str(loaded), loaded.repeat, backend, seed) == (
        "w=q8_0[1, 32] (padded), out_dtype=bfloat16",
        True,
        "metal",
        3,
    )
    assert loaded.arguments["w"].arrays["data"].tolist() == [list(range(34))]


def test_any_damaged_byte_is_refused_or_harmless(path):
    content, digest, refused = path.read_bytes(), load(path).case.digest(), 0
    for at in [*range(0, len(content), len(content) // 100), *range(len(content) - 200, len(content))]:
        path.write_bytes(content[:at] + bytes([content[at] ^ 0x55]) + content[at + 1 :])
        try:
            assert load(path).case.digest() == digest
        except ValueError as error:
            refused += "is not a valid replay file" in str(error)
    assert refused > 100


def rewritten(change):
    def damage(path):
        members = dict(np.load(path))
        header = json.loads(members["header"].tobytes())
        change(header, members)
        np.savez(path, **members | {"header": np.frombuffer(json.dumps(header).encode(), np.uint8)})

    return damage


def unparsable_member(path):
    """It is longer than zipfile's first read."""
    np.savez(path, header=np.zeros(10_000, np.uint8))
    path.write_bytes(path.read_bytes().replace(b"), }", b"), |"))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda path: path.unlink(), "No such file"),
        (lambda path: path.write_bytes(path.read_bytes()[:-30]), "not a zip file"),
        (lambda path: np.savez(path, x=np.zeros(3, np.uint8)), "it lacks 'header'"),
        (lambda path: np.savez(path, header=np.array([{}], object)), "does not hold plain bytes"),
        (unparsable_member, "Bad CRC"),
        (rewritten(lambda header, _: header.update(seed=float("inf"))), "infinity"),
        (rewritten(lambda header, _: header["case"].update({"a\nPASS": 1})), r"a\nPASS"),
        (rewritten(lambda header, _: header.update(version=3)), "its version is 3"),
        (rewritten(lambda header, _: header["case"].update(op="gemm")), "its op is 'gemm'"),
        (rewritten(lambda header, _: header["case"].update(out="sideways")), "'sideways'"),
        (rewritten(lambda header, _: header["case"].update(tiling=[["y"], 2, 0])), "cannot be tiled"),
        (rewritten(lambda header, _: header["case"].update(format=[])), "must be text"),
        (rewritten(lambda header, _: header["case"]["arguments"].pop("w")), "missing a required argument: 'w'"),
        (rewritten(lambda _, members: members.update(array0=members["array0"][1:])), "bytes, which is not a"),
    ],
)
def test_a_bad_file_gives_one_line_with_its_cause(path, damage, message):
    damage(path)
    result = CliRunner().invoke(app, ["replay", str(path), "--jobs", "0"])
    [line] = result.output.splitlines()
    assert (result.exit_code, str(path) in line, message in line) == (2, True, True), line


def test_a_file_past_the_limit_is_refused(path, monkeypatch):
    monkeypatch.setattr(replay_file, "MAX_BYTES", 100)
    with pytest.raises(ValueError, match="the limit is 100"):
        load(path)
