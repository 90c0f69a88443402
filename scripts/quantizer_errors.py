"""Print lowbit's quantisation errors beside ggml's on a real model, as in docs/reference/formats.md."""

import argparse
import ctypes
from pathlib import Path

import numpy as np

import lowbit
from lowbit import ref
from lowbit.formats import BlockFormat

LAYERS = (0, 10, 20, 29)


def quantize_with_ggml(
    library: ctypes.CDLL, x: np.ndarray, format: BlockFormat, importance: np.ndarray | None
) -> lowbit.QuantizedTensor:
    data = np.empty(x.size // format.block_size * format.block_bytes, np.uint8)
    start_and_shape = map(ctypes.c_int64, (0, *x.shape))
    weights = None if importance is None else importance.ctypes
    library.ggml_quantize_chunk(format.type_id, x.ctypes, data.ctypes, *start_and_shape, weights)
    return lowbit.QuantizedTensor.from_ggml(data, format.name, x.shape)


def percent_error(x: np.ndarray, w: lowbit.QuantizedTensor) -> str:
    exact = x.astype(np.float64)
    return f"{100 * np.linalg.norm(exact - np.asarray(ref.dequantize(w))) / np.linalg.norm(exact):#.4g}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkpoint", type=Path, help="the folder of HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--ggml", type=Path, help="llama.cpp's libggml-base shared library")
    arguments = parser.parse_args()
    try:
        weights = lowbit.load(arguments.checkpoint)
        x = np.concatenate([weights[f"model.layers.{i}.mlp.down_proj.weight"] for i in LAYERS]).astype(np.float32)
        library = arguments.ggml and ctypes.CDLL(str(arguments.ggml.resolve()))
    except KeyError as error:
        parser.error(f"{arguments.checkpoint} has no tensor {error}.")
    except (OSError, ValueError) as error:
        parser.error(str(error))

    print("| format | bits per weight | lowbit | lowbit, importance 1 | ggml | ggml, importance 1 |\n|" + " --- |" * 6)
    ones = np.ones(x.shape[1], np.float32)
    for name, format in lowbit.FORMATS.items():
        w, errors = ref.quantize(x, name), ["", "", ""]
        if format.rule is not None and format.takes_importance:
            errors[0] = percent_error(x, ref.quantize(x, name, importance=ones))
        if library and format.type_id is not None:
            if not library.ggml_quantize_requires_imatrix(format.type_id) & 1:  # a C bool
                errors[1] = percent_error(x, quantize_with_ggml(library, x, format, None))
            errors[2] = percent_error(x, quantize_with_ggml(library, x, format, ones))
        print(f"| `{name}` | {8 * w.nbytes / x.size:.5g} | {percent_error(x, w)} | {' | '.join(errors)} |", flush=True)


if __name__ == "__main__":
    main()
