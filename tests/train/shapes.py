"""A small VOC dataset of red squares and green discs."""

import cv2
import numpy as np

NAMES = ("disc", "square")


def write_shapes(root, train=12, val=4, size=(64, 48), names=NAMES, sides=(12, 28), seed=0):
    random = np.random.default_rng(seed)
    for part in ("Annotations", "JPEGImages", "ImageSets/Main"):
        (root / part).mkdir(parents=True)
    for split, count in (("train", train), ("val", val)):
        stems = [f"{split}{number}" for number in range(count)]
        (root / "ImageSets" / "Main" / f"{split}.txt").write_text("\n".join(stems))
        for stem in stems:
            pixels = random.integers(0, 60, (size[1], size[0], 3), np.uint8)
            objects = ""
            for half, kind in enumerate(random.permutation(2)):  # one object in each half
                side = int(random.integers(*sides))
                x = half * size[0] // 2 + int(random.integers(size[0] // 2 - side))
                y = int(random.integers(size[1] - side))
                if kind:
                    pixels[y : y + side, x : x + side] = 0, 0, 255
                else:
                    cv2.circle(pixels, (x + side // 2, y + side // 2), side // 2, (0, 255, 0), -1)
                objects += (
                    f"<object><name>{names[kind % len(names)]}</name><bndbox><xmin>{x}</xmin>"
                    f"<ymin>{y}</ymin><xmax>{x + side}</xmax><ymax>{y + side}</ymax>"
                    "</bndbox></object>"
                )
            cv2.imwrite(str(root / "JPEGImages" / f"{stem}.jpg"), pixels)
            (root / "Annotations" / f"{stem}.xml").write_text(f"<annotation>{objects}</annotation>")
    return root
