"""The graph, the built-in architectures, their PyTorch module, checkpoints and importers."""
