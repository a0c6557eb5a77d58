"""Kernels for a CPU. Imported only when they are chosen."""
