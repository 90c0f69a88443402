"""The tiles of the matmul and attention kernels, for an H100. `scripts/tune_tiles.py` rewrites the table."""

TILES: dict[str, dict[str, int]] = {
    "cuda_cores, tokens 1, short k": {"rows": 4, "threads": 32},
    "cuda_cores, tokens 1, long k": {"rows": 4, "threads": 64},
    "cuda_cores, tokens 4, short k": {"rows": 4, "threads": 32},
    "cuda_cores, tokens 4, long k": {"rows": 4, "threads": 64},
    "few_rows, columns 8, one wave": {"warps": 8, "registers": 128},
    "few_rows, columns 8": {"warps": 4, "registers": 128},
    "few_rows, columns 16": {"warps": 4, "registers": 168},
    "tiled, tokens 16": {"rows": 64, "stages": 2, "registers": 128},
    "tiled, tokens 32": {"rows": 64, "stages": 2, "registers": 128},
    "tiled, tokens 64": {"rows": 64, "stages": 2, "registers": 168},
    "prefill, width 128": {"rows": 64, "keys": 64, "warps": 4, "stages": 3},
    "prefill, width 256": {"rows": 128, "keys": 64, "warps": 8, "stages": 2},
    "prefill, wider": {"rows": 64, "keys": 32, "warps": 8, "stages": 2},
    "prefill, float32": {"rows": 64, "keys": 32, "warps": 4, "stages": 2},
    "prefill, without wgmma": {"rows": 64, "keys": 32, "warps": 4, "stages": 2},
    "decode, width 256": {"keys": 64, "warps": 4, "stages": 3},
    "decode, wider": {"keys": 32, "warps": 8, "stages": 3},
    "decode, mixed types": {"keys": 32, "warps": 4, "stages": 3},
    "decode, float32": {"keys": 64, "warps": 8, "stages": 2},
}
