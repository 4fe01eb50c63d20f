"""How a convolution is cut into tiles."""

from typing import NamedTuple

MAX_CHANNELS, MAX_DEPTH = 128, 128


class Chip(NamedTuple):
    multiprocessors: int
    shared_bytes: int  # that one block may have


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


# Each tile, with the programs for each multiprocessor and the depth of the product that it needs.
# On an H100, the first that fits comes within 4% of the best of 24 tiles for each layer, over
# yolov7 and yolov7-tiny at batch 1, 8 and 32.
_PREFERRED = (
    (Tile(128, 128, 64, 4, 3), 0.5, 0),
    (Tile(128, 64, 64, 4, 3), 3, 0),
    (Tile(64, 64, 128, 4, 3), 0.5, 512),
    (Tile(64, 32, 128, 4, 4), 0, 512),
    (Tile(128, 64, 32, 4, 4), 1, 0),
    (Tile(64, 64, 64, 4, 3), 0, 0),
    (Tile(128, 32, 32, 4, 3), 1.5, 0),
    (Tile(64, 32, 32, 4, 4), 0, 0),
)


def choose_tile(size: Product, chip: Chip) -> Tile:
    if size.gathered or size.channels % 16:
        return Tile(128 if size.pixels > 1 << 20 else 64, 32, 32, 4, 1)
    for tile, programs, depth in _PREFERRED:
        if (
            size.channels % tile.depth == 0
            and tile.channels <= max(32, size.out_channels + 1)  # a head has 255
            and size.programs(tile) >= programs * chip.multiprocessors
            and size.channels * size.kernel**2 >= depth
            and 2 * tile.stages * tile.depth * (tile.pixels + tile.channels) <= chip.shared_bytes
        ):
            return tile
    return Tile(64, 32, 16, 4, 4)
