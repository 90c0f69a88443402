"""Apple's limits, from the Metal Feature Set Tables. runtime.h holds the one on threadgroup memory."""

MAX_BUFFERS = 31
MAX_THREADS = 1024  # in a threadgroup
MAX_INLINE_BYTES = 4096  # of an argument that is not a tensor
MAX_GRID_SIZE = 2**32 - 1  # along one axis, since positions are 32-bit
SIMD_WIDTH = 32
