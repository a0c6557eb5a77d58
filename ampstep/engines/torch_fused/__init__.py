"""torch's own fused optimizer kernels, called by the step, on a CPU and on CUDA."""
