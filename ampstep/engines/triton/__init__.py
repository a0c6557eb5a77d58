"""Kernels for CUDA. Imported only when they are chosen."""
