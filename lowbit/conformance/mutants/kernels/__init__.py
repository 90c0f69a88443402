"""Right kernels in NumPy, tiled as a GPU kernel would be. Most mutants are an edit to the text of one."""
