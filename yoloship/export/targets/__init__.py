"""Layouts and files for other hosts: Triton, DeepStream, Frigate and YOLOv7's NMS clients."""
