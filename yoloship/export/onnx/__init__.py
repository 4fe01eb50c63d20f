"""Write ONNX, and change its layout and precision. No torch."""
