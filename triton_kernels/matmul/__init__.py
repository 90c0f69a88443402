"""The kernels behind `linear` and `expert_linear`, one for each range of rows. None of them knows a format."""
