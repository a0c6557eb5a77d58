"""Kernels for a CPU, imported only when this engine is chosen."""
