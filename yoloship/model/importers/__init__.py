"""Readers for other tools' model files. None needs torch, and none runs code from a file."""
