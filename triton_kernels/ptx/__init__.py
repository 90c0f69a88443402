"""Inline PTX that Triton has no builtin for."""
