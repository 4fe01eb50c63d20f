"""FP16 inference with our own convolution kernel, written in Triton."""
