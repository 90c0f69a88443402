"""The flash backend of torch's `scaled_dot_product_attention`, on CUDA."""

from sdpa_adapter import attention_by
from torch.nn.attention import SDPBackend

DEVICE = "cuda"
CUDA_GRAPHS = False  # the adapter reads the mask on the host
attention = attention_by(SDPBackend.FLASH_ATTENTION)
