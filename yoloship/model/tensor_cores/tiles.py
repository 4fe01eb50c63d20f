"""How a convolution is cut into tiles."""

from typing import NamedTuple

MAX_CHANNELS, MAX_DEPTH = 256, 128


class Chip(NamedTuple):
    multiprocessors: int
    shared_bytes: int  # that one block may have
    chains: bool  # has programmatic dependent launch


class Tile(NamedTuple):
    pixels: int
    channels: int
    depth: int
    warps: int
    stages: int


class Product(NamedTuple):
    """A convolution as `images` matrix products."""

    images: int
    pixels: int
    channels: int
    out_channels: int
    kernel: int
    gathered: bool  # the source's channels are not neighbours in memory

    def programs(self, tile: Tile) -> int:
        return self.images * -(-self.pixels // tile.pixels) * -(-self.out_channels // tile.channels)


def choose_tile(size: Product, chip: Chip) -> Tile:
    """The largest tile that still gives each multiprocessor work."""
    if size.gathered or size.channels % 16:
        return Tile(128, 32, 32, 4, 1)
    depth = next(depth for depth in (64, 32, 16) if size.channels % depth == 0)
    for pixels, channels, warps in ((128, 128, 8), (128, 64, 4), (64, 64, 4), (64, 32, 4)):
        tile = Tile(pixels, channels, depth, warps, 3 if pixels > 64 else 4)
        if channels < 2 * size.out_channels and size.programs(tile) >= 0.7 * chip.multiprocessors:
            break
    return tile
