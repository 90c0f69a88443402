"""Runs the suite's cases on the Triton kernels with every array in an allocation of exactly its size.

    PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer --error-exitcode 1 python scripts/sanitize.py [OP ...]

`lowbit conform` puts guard bytes around its arrays, so there the sanitizer would miss a small overrun.
"""

import sys

import torch

from lowbit import triton_kernels
from lowbit.arrays import to_torch
from lowbit.conformance.backends import load_backend
from lowbit.conformance.case import draw_case, map_arrays
from lowbit.conformance.ops import OPS


def run(op: str, format: str) -> int:
    cases = [draw_case(OPS[op], format, 0, index) for index in range(OPS[op].count)]
    backend = load_backend("triton")
    cases = list(filter(backend.supports, cases))
    for case in cases:
        with backend.choosing_kernels(case):
            getattr(triton_kernels, op)(**map_arrays(lambda array: to_torch(array).cuda(), case.arguments))
    torch.cuda.synchronize()
    return len(cases)


if __name__ == "__main__":
    for name in sys.argv[1:] or OPS:
        print(name, sum(run(name, format) for format in OPS[name].formats or [""]), "cases")
