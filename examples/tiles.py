"""Find small objects in a large image by detecting in overlapping tiles.

    python examples/tiles.py model.onnx photo.jpg

It needs the package `supervision`.
"""

import sys

import supervision as sv

from yoloship import Detector
from yoloship.runtime.images import Pixels, load_image


def detect_in_tiles(detector: Detector, pixels: Pixels) -> sv.Detections:
    """Boxes in the whole image. Tiles are the model's size, so nothing is shrunk."""

    def detect_tile(tile: Pixels) -> sv.Detections:
        return detector(tile).to_supervision()

    canvas = detector.manifest.canvas
    slicer = sv.InferenceSlicer(
        detect_tile,
        slice_wh=(canvas.width, canvas.height),
        overlap_wh=(canvas.width // 4, canvas.height // 4),  # more than an object's size
        # An object at a tile's edge is found in part, and that box lies inside the whole one.
        overlap_metric=sv.OverlapMetric.IOS,
        overlap_filter=sv.OverlapFilter.NON_MAX_MERGE,
    )
    return slicer(pixels)


def main(model: str, image: str) -> None:
    with Detector(model) as detector:
        boxes = detect_in_tiles(detector, load_image(image))
    for box, _, score, _, _, data in boxes:
        print(f"{data['class_name']} {score:.2f} at {box.round().astype(int).tolist()}")


if __name__ == "__main__":
    main(*sys.argv[1:])
