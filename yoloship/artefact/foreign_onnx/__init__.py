"""Other exporters' ONNX files, edited in memory into our own layouts."""

from yoloship.artefact.foreign_onnx.adoption import adopt

__all__ = ["adopt"]
