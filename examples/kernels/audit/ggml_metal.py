"""llama.cpp's Metal matmuls, in the emulator. LLAMA_CPP_SOURCE names a checkout.

With STRICT=1 the emulator also stops at races and misaligned loads.
"""

import os
from pathlib import Path

from metal_adapter import linear_through

from lowbit.bench.metal_llama import LlamaCpp

DEVICE = "cpu"

linear = linear_through(LlamaCpp(Path(os.environ["LLAMA_CPP_SOURCE"]), strict=os.environ.get("STRICT") == "1"))
