"""INT8 and FP8 as passes over an ONNX graph: calibration, Q/DQ placement, the gate. No torch."""
