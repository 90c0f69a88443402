"""Error metrics, plots and tables for numerical experiments. They take NumPy, JAX and torch arrays alike."""

from lowbit.analysis.display import panels, plot_lines, print_table
from lowbit.analysis.metrics import bits_per_weight, relative_error, round_to, ulp_distance

__all__ = ["bits_per_weight", "panels", "plot_lines", "print_table", "relative_error", "round_to", "ulp_distance"]
