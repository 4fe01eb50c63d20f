"""The CUDA pipeline: letterbox, decode and NMS kernels around a network."""
