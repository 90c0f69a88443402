import errno
import os
import subprocess
import sys

import numpy as np
import pytest
import torch

from lowbit import QuantizedTensor, load_gguf, save_gguf
from lowbit.arrays import BFLOAT16
from lowbit.io.replacing import replacing

DATA = np.random.default_rng(0).integers(0, 256, (2, 3, 176), np.uint8)
W = QuantizedTensor.from_ggml(DATA, "q5_k", (2, 3, 256))
DENSE = np.arange(6, dtype=np.float32).reshape(2, 3)

TYPED_VALUES = [
    ("é", ["STRING"]),
    (True, ["BOOL"]),
    (7, ["UINT32"]),
    (-7, ["INT32"]),
    (2**40, ["INT64"]),
    (0.5, ["FLOAT32"]),
    (1e300, ["FLOAT64"]),
    (np.uint16(7), ["UINT16"]),
    (np.int32(7), ["INT32"]),
    (np.uint64(2**63), ["UINT64"]),
    (np.float64(0.1), ["FLOAT64"]),
    (["a", ""], ["ARRAY", "STRING"]),
    ([1, 2], ["ARRAY", "INT32"]),
    ([0.5, 2], ["ARRAY", "FLOAT32"]),
    ([True, False], ["ARRAY", "BOOL"]),
    (np.uint8([1, 2]), ["ARRAY", "UINT8"]),
]
METADATA = {f"key.{i}": value for i, (value, _) in enumerate(TYPED_VALUES)}


def test_the_gguf_package_reads_the_same_tensors_and_types(tmp_path):
    gguf = pytest.importorskip("gguf")
    save_gguf(tmp_path / "out.gguf", {"dense": DENSE, "w": W}, METADATA | {"general.alignment": 64})
    reader = gguf.GGUFReader(tmp_path / "out.gguf")
    for key, (value, types) in zip(METADATA, TYPED_VALUES):
        assert [kind.name for kind in reader.fields[key].types] == types
        np.testing.assert_array_equal(reader.fields[key].contents(), value)
    dense, w = reader.tensors
    np.testing.assert_array_equal(dense.data, DENSE, strict=True)
    assert (w.tensor_type.name, w.shape.tolist(), w.data_offset % 64) == ("Q5_K", [256, 3, 2], 0)
    np.testing.assert_array_equal(w.data, DATA)


def test_a_file_saved_over_itself_keeps_its_bytes_and_mode(tmp_path):
    awkward = {"no strings": [], "no numbers": np.int8([]), "not UTF-8": ["\udcff"]}
    tensors = {"w": W, "scalar": np.float32(3), "empty": np.zeros((0, 2), np.int32)}
    save_gguf(path := tmp_path / "model.gguf", tensors, METADATA | awkward)
    path.chmod(0o600)
    before, weights = path.read_bytes(), load_gguf(path)
    save_gguf(path, weights, weights.metadata)
    assert path.read_bytes() == before and b"\1\0\0\0\0\0\0\0\xff" in before
    assert path.stat().st_mode & 0o777 == 0o600


def test_views_torch_tensors_and_other_byte_orders_are_saved_by_value(tmp_path):
    tensors = {"view": DENSE.T, "big": DENSE.T.astype(">f4"), "torch": torch.tensor(DENSE).bfloat16().T}
    save_gguf(tmp_path / "out.gguf", tensors | {"w": W.to("cpu")})
    weights = load_gguf(tmp_path / "out.gguf")
    assert [weights[name].astype(float).tolist() for name in tensors] == [DENSE.T.tolist()] * 3
    assert weights["torch"].dtype == BFLOAT16
    np.testing.assert_array_equal(weights["w"].arrays["data"], DATA)


def test_the_keys_of_a_split_file_are_dropped(tmp_path):
    save_gguf(tmp_path / "out.gguf", {}, {"split.count": np.uint16(2), "kept": 1})
    assert load_gguf(tmp_path / "out.gguf").metadata == {"kept": 1}


def test_a_failed_write_leaves_the_old_file_and_nothing_else(tmp_path, monkeypatch):
    def full_disk(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    (path := tmp_path / "model.gguf").write_bytes(b"old")
    monkeypatch.setattr(os, "fsync", full_disk)
    with pytest.raises(OSError, match=r"No space left.*model\.gguf"):
        save_gguf(path, {"w": W})
    assert path.read_bytes() == b"old" and list(tmp_path.iterdir()) == [path]


def test_the_next_save_removes_what_a_killed_one_left(tmp_path):
    script = """
import os, pathlib, sys
from lowbit.io.replacing import replacing
with replacing(pathlib.Path(sys.argv[1])) as file:
    file.write(bytes(2**20))
    os.kill(os.getpid(), 9)"""
    subprocess.run([sys.executable, "-c", script, path := tmp_path / "model[1].gguf"])
    [left] = tmp_path.iterdir()
    assert left.name.startswith("model[1].gguf.")
    save_gguf(path, {})
    assert list(tmp_path.iterdir()) == [path]


def test_a_save_leaves_another_in_progress_alone(tmp_path):
    with replacing(path := tmp_path / "model.gguf") as file:
        file.write(bytes(2**20))
        save_gguf(path, {})
    assert path.read_bytes() == bytes(2**20)


LLAMA = {"general.architecture": "llama"}


@pytest.mark.parametrize(
    ("key", "value", "types"),
    [
        ("llama.rope.freq_base", 500_000, ["FLOAT32"]),
        ("llama.attention.layer_norm_rms_epsilon", np.float64(1e-5), ["FLOAT32"]),
        ("llama.block_count", np.int64(2), ["UINT32"]),
        ("llama.context_length", 4096.0, ["UINT32"]),
        ("llama.attention.causal", 1, ["BOOL"]),
        ("llama.attention.head_count", np.int64([4, 4]), ["ARRAY", "UINT32"]),
        ("llama.attention.head_count", [4, 4], ["ARRAY", "INT32"]),
        ("llama.attention.sliding_window_pattern", [True, False], ["ARRAY", "BOOL"]),
        ("tokenizer.ggml.scores", [0, -1], ["ARRAY", "FLOAT32"]),
        ("tokenizer.ggml.token_type", np.int64([1, 3]), ["ARRAY", "INT32"]),
        ("mine.block_count", np.int64(2), ["INT64"]),
    ],
)
def test_a_key_that_llama_cpp_reads_gets_the_type_that_it_demands(key, value, types, tmp_path):
    save_gguf(tmp_path / "out.gguf", {}, LLAMA | {key: value})
    field = pytest.importorskip("gguf").GGUFReader(tmp_path / "out.gguf").fields[key]
    assert [kind.name for kind in field.types] == types
    np.testing.assert_allclose(field.contents(), value, rtol=1e-7)


def test_a_wrong_destination_is_named(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"absent/out\.gguf"):
        save_gguf(tmp_path / "absent" / "out.gguf", {})
    with pytest.raises(ValueError, match="not a regular file"):
        save_gguf(tmp_path, {})


NF4 = QuantizedTensor.from_codes(DATA[0, 0, :1], "nf4", (2,), absmax=DENSE[0, :1], block_size=64)


@pytest.mark.parametrize(
    ("tensors", "metadata", "message"),
    [
        ({"w": NF4}, {}, "tensor 'w' is nf4, but GGUF holds only"),
        ({"w": DATA}, {}, "tensor 'w' is uint8"),
        ({"w": [1.0]}, {}, "tensor 'w' is a list"),
        ({"w": np.zeros((1,) * 5)}, {}, "GGUF allows 4 dimensions"),
        ({"w" * 64: DENSE}, {}, "longer than the 63 bytes"),
        ([W], {}, "tensors is a list"),
        ({1: W}, {}, "tensors has the key 1"),
        ({}, {"key": None}, "metadata key 'key' is None"),
        ({}, {"key": ["a", 1]}, "metadata key 'key'"),
        ({}, {"key": [[1], [2, 3]]}, "metadata key 'key'"),
        ({}, {"key": 2**70}, "metadata key 'key'"),
        ({}, {"general.alignment": 0}, "general.alignment is 0"),
        ({}, {"": 1}, "metadata has the key '', but none may be empty"),
        ({"a\0b": DENSE}, {}, "or hold NUL"),
        ({}, {"general.architecture": 1}, "is 1, but llama.cpp reads it as str"),
        ({}, LLAMA | {"llama.block_count": "2"}, "is '2', but llama.cpp reads it as uint32"),
        ({}, LLAMA | {"llama.block_count": 2.5}, "reads it as uint32"),
        ({}, LLAMA | {"llama.rope.freq_base": 1e300}, "reads it as float32"),
        ({}, {"tokenizer.ggml.padding_token_id": -1}, "reads it as uint32"),
    ],
)
def test_what_gguf_cannot_hold_is_named_and_nothing_is_written(tmp_path, tensors, metadata, message):
    with pytest.raises((TypeError, ValueError), match=message):
        save_gguf(tmp_path / "out.gguf", tensors, metadata)
    assert not list(tmp_path.iterdir())
