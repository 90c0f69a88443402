"""Measures the suite: kernels with one fault each, which it must catch, and right variants, which it must pass."""
