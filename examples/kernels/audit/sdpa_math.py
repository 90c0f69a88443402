"""The math backend of torch's `scaled_dot_product_attention`, on the CPU."""

from sdpa_adapter import attention_by
from torch.nn.attention import SDPBackend

DEVICE = "cpu"
attention = attention_by(SDPBackend.MATH)
