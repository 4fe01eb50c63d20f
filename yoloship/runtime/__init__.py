"""What an edge device installs: images in, boxes out. Nothing here imports torch."""
