"""The benchmarks behind `lowbit bench`."""

__all__: list[str] = []
