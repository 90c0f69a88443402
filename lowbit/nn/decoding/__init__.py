"""Makes `generate` fast for a packed model: fused layers, and a decoding step that is replayed from a CUDA graph."""
