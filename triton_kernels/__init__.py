"""The ops as Triton kernels, on torch tensors. CUDA tensors run compiled, CPU tensors through Triton's interpreter."""

__all__: list[str] = []
