import numpy as np
import pytest
import torch

from lowbit import QuantizedTensor

BYTES, SCALES = np.arange(72, dtype=np.uint8), np.ones(3, np.float32)


def test_ggml_bytes_are_wrapped_not_copied():
    w = QuantizedTensor.from_ggml(BYTES, "Q4_0", [2, 64])
    assert (w.format, w.shape, w.nbytes, w.arrays["data"].shape) == ("q4_0", (2, 64), 72, (2, 36))
    assert np.shares_memory(w.arrays["data"], BYTES)
    assert w.to("cpu").arrays["data"].flatten().tolist() == BYTES.tolist()


def test_to_refuses_a_dtype():
    with pytest.raises(TypeError, match=r"must be a device\. Use dequantize"):
        QuantizedTensor.from_ggml(BYTES, "q4_0", [2, 64]).to(torch.float16)


@pytest.mark.parametrize(
    ("data", "format", "shape", "error", "message"),
    [
        (BYTES, "q4_0", (8, 16), ValueError, "whole number of 32-weight blocks"),
        (BYTES, "q4_0", (3, 32), ValueError, r"data is uint8\[72\], but must have 54 elements"),
        (BYTES, "q4_0", (-2, -64), ValueError, "negative"),
        (BYTES, "q4_0", 128, TypeError, "sequence of integers"),
        (BYTES, "nf4", (2, 64), ValueError, "'nf4', but must be a GGML one"),
        (BYTES.view(np.int8), "q4_0", (2, 64), TypeError, "must be uint8"),
        (BYTES.tobytes(), "q4_0", (2, 64), TypeError, "data is a bytes"),
    ],
)
def test_ggml_parts_that_do_not_fit_are_named(data, format, shape, error, message):
    with pytest.raises(error, match=message):
        QuantizedTensor.from_ggml(data, format, shape)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"block_size": 128}, r"absmax is float32\[3\], but must have 2 elements"),
        ({"block_size": 50}, "block_size is 50"),
        ({"code": SCALES}, "code is float32.*16 elements"),
        ({"offset": SCALES[:1]}, "nested_block_size is None"),
        ({"offset": SCALES[:1], "nested_block_size": 256}, "absmax is float32.*must be uint8"),
    ],
)
def test_table_parts_that_do_not_fit_are_named(changes, message):
    with pytest.raises((ValueError, TypeError), match=message):
        QuantizedTensor.from_codes(BYTES, "nf4", (11, 13), **{"absmax": SCALES, "block_size": 64} | changes)


@pytest.mark.parametrize("storage", [torch.bfloat16, torch.float32, torch.int8])
def test_from_bitsandbytes_reads_the_same_bytes_in_any_storage(storage):
    functional = pytest.importorskip("bitsandbytes.functional")
    x = torch.randn(16, 64, generator=torch.Generator().manual_seed(0))
    plain, state = functional.quantize_4bit(x, quant_type="nf4")
    w = QuantizedTensor.from_bitsandbytes(*functional.quantize_4bit(x, quant_type="nf4", quant_storage=storage))
    assert (w.format, w.shape, w.block_size) == ("nf4", (16, 64), 64)
    assert torch.equal(w.arrays["data"], plain.flatten()) and torch.equal(w.arrays["absmax"], state.absmax)


def test_from_bitsandbytes_names_swapped_arguments():
    with pytest.raises(TypeError, match=r"quant_state is float32\[1\], but must be a QuantState"):
        QuantizedTensor.from_bitsandbytes(object(), torch.zeros(1))
