"""Run a model in PyTorch: on the CPU, on cuDNN, or on our own convolution."""
