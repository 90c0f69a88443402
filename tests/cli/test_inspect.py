import json

import numpy as np
import pytest
from safetensors.numpy import save_file
from typer.testing import CliRunner

from lowbit import QuantizedTensor, save_gguf
from lowbit.cli import app
from lowbit.formats import BLOCK_FORMATS
from lowbit.formats.codebooks import DYNAMIC_MAP, NF4


def inspect(*arguments):
    result = CliRunner().invoke(app, ["inspect", *map(str, arguments)], catch_exceptions=False)
    return result.exit_code, [" ".join(line.split()) for line in result.output.splitlines()]


def zeros(name, **first_block):
    format = BLOCK_FORMATS[name]
    blocks = np.zeros((3, format.block_bytes), np.uint8)
    for field, value in first_block.items():
        blocks[0, format.offset(field) :][: format.fields[field]].view("u1" if field == "e" else "f2")[:] = value
    return QuantizedTensor.from_ggml(blocks, name, (3, format.block_size))


def test_it_lists_tensors_formats_and_bits_per_weight(tmp_path):
    save_gguf(tmp_path / "model.gguf", {"w": zeros("q5_k"), "norm": np.ones(256, np.float32)})
    status, lines = inspect(tmp_path / "model.gguf")
    assert status == 0
    assert {"w q5_k [3, 256] 5.50", "q5_k 1 768 75.0% 5.50", "all 2 1,024 100.0% 12.12"} <= set(lines)


@pytest.mark.parametrize("bad", [zeros("q6_k", d=np.nan), zeros("q4_1", m=np.inf), zeros("mxfp4", e=255)], ids=str)
def test_non_finite_scales_are_reported(tmp_path, bad):
    save_gguf(tmp_path / "model.gguf", {"good": zeros("q8_0"), "bad": bad})
    status, lines = inspect(tmp_path / "model.gguf", "--summary")
    assert status == 1
    assert lines[1].startswith("bad ") and lines[1].endswith("non-finite scale: 1") and not lines[2]
    assert lines[-1] == "Non-finite scales in 1 of 2 quantised tensors."


def test_a_bad_nested_scale_counts_for_every_block_under_it(tmp_path):
    state = {"quant_type": "nf4", "blocksize": 32, "shape": [40, 32], "nested_blocksize": 32, "nested_offset": 0.5}
    parts = {
        "": np.zeros(640, np.uint8),
        ".absmax": np.zeros(40, np.uint8),
        ".quant_map": NF4,
        ".nested_absmax": np.float32([1, np.nan]),
        ".nested_quant_map": DYNAMIC_MAP,
        ".quant_state.bitsandbytes__nf4": np.frombuffer(json.dumps(state).encode(), np.uint8),
    }
    save_file({f"w{suffix}": array for suffix, array in parts.items()}, tmp_path / "model.safetensors")
    status, lines = inspect(tmp_path)
    assert status == 1 and lines[1].startswith("w nf4 [40, 32]") and lines[1].endswith("non-finite scale: 8")


def test_an_unknown_format_is_listed(tmp_path):
    save_gguf(path := tmp_path / "model.gguf", {"w": zeros("mxfp4")})
    path.write_bytes(path.read_bytes().replace(bytes([BLOCK_FORMATS["mxfp4"].type_id]), bytes([200])))
    status, lines = inspect(path)
    assert status == 0 and lines[1] == "w type 200 [3, 32] - lowbit cannot decode this format"


def test_names_are_neither_markup_nor_terminal_escapes(tmp_path):
    save_gguf(tmp_path / "model.gguf", {"[/red]:smile:\x1b[2J\n\udcff": zeros("q8_0")})
    assert inspect(tmp_path / "model.gguf")[1][1] == r"[/red]:smile:\x1b[2J\n\udcff q8_0 [3, 32] 8.50"


@pytest.mark.parametrize("content", [None, b"", b"GGUF\3\0\0\0", b"<html>"])
def test_a_bad_file_gives_one_line(tmp_path, content):
    if content is not None:
        (tmp_path / "bad.gguf").write_bytes(content)
    status, lines = inspect(tmp_path / "bad.gguf")
    assert status == 2 and len(lines) == 1 and lines[0].startswith(f"error: {tmp_path / 'bad.gguf'}: ")
