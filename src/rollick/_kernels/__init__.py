"""numba loops over NumPy arrays. They check no bounds, so their callers must."""
