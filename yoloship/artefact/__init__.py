"""What model files say of themselves: manifests, ONNX graphs, other exporters' files. No torch."""
