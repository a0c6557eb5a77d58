"""Kernels for CUDA, imported only when this engine is chosen."""
