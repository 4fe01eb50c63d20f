"""Time from a dataset's path to checked training splits, and the memory that takes.

    python -m benchmarks.dataset_loading [--images 120000] [--formats yolo,voc,coco,lines]

The images are hard links to a few 640x480 JPEGs, with 7 boxes each as in COCO, so the files are in
the page cache: a cold disk adds its own time. Each format is timed in a fresh process.
"""

import io
import json
import multiprocessing
import resource
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import typer
from numpy.typing import NDArray
from PIL import Image

from yoloship.data.load import open_dataset

WIDTH, HEIGHT, BOXES, CLASSES = 640, 480, 7, 80

Labels = NDArray[np.int64]  # (images, BOXES, 5): left, top, right, bottom, class


def write_images(root: Path, count: int) -> Labels:
    random = np.random.default_rng(0)
    Image.new("RGB", (WIDTH, HEIGHT)).save(file := io.BytesIO(), "JPEG", optimize=True)
    start, rest = file.getvalue()[:2], file.getvalue()[2:]
    (root / "images").mkdir()
    for index in range(count):
        # Each differs by a comment. Their lengths are alike, the worst case for finding copies.
        comment = b"\xff\xfe\x00\x0c%010d" % index
        (root / f"images/{index}.jpg").write_bytes(start + comment + rest)
    (root / "classes.txt").write_text("\n".join(f"class{index}" for index in range(CLASSES)))
    corners = random.integers(0, 240, (count, BOXES, 2))
    ends = corners + random.integers(8, 240, corners.shape)
    return np.dstack([corners, ends, random.integers(0, CLASSES, (count, BOXES))])


def write_yolo(root: Path, labels: Labels) -> Path:
    (root / "labels").mkdir()
    for index, boxes in enumerate(labels):
        (root / f"labels/{index}.txt").write_text(
            "".join(
                f"{c} {(x + u) / 2 / WIDTH:.6f} {(y + v) / 2 / HEIGHT:.6f} "
                f"{(u - x) / WIDTH:.6f} {(v - y) / HEIGHT:.6f}\n"
                for x, y, u, v, c in boxes.tolist()
            )
        )
    (root / "list.txt").write_text("".join(f"./images/{i}.jpg\n" for i in range(len(labels))))
    (root / "data.yaml").write_text("train: list.txt\nnames: classes.txt\n")
    return root / "data.yaml"


def write_voc(root: Path, labels: Labels) -> Path:
    (root / "Annotations").mkdir()
    for index, boxes in enumerate(labels):
        objects = "".join(
            f"<object><name>class{c}</name><difficult>0</difficult><bndbox><xmin>{x}</xmin>"
            f"<ymin>{y}</ymin><xmax>{u}</xmax><ymax>{v}</ymax></bndbox></object>\n"
            for x, y, u, v, c in boxes.tolist()
        )
        (root / f"Annotations/{index}.xml").write_text(f"<annotation>\n{objects}</annotation>")
    return root / "Annotations"


def write_coco(root: Path, labels: Labels) -> Path:
    content = {
        "categories": [{"id": index, "name": f"class{index}"} for index in range(CLASSES)],
        "images": [{"id": index, "file_name": f"{index}.jpg"} for index in range(len(labels))],
        "annotations": [
            {"image_id": index, "category_id": c, "bbox": [x, y, u - x, v - y]}
            for index, boxes in enumerate(labels.tolist())
            for x, y, u, v, c in boxes
        ],
    }
    (root / "labels.json").write_text(json.dumps(content))
    return root / "labels.json"


def write_lines(root: Path, labels: Labels) -> Path:
    lines = (
        " ".join([f"images/{index}.jpg", *(",".join(map(str, box)) for box in boxes.tolist())])
        for index, boxes in enumerate(labels)
    )
    (root / "lines.txt").write_text("\n".join(lines))
    return root / "lines.txt"


WRITERS = {"yolo": write_yolo, "voc": write_voc, "coco": write_coco, "lines": write_lines}


def measure(path: Path) -> tuple[int, float, float, float]:
    """Images, seconds on the clock and on the CPU, and the process's peak megabytes on Linux."""
    start, cpu_start = time.perf_counter(), time.process_time()
    images = sum(len(split.samples) for split in open_dataset(path).training_splits())
    seconds, cpu_seconds = time.perf_counter() - start, time.process_time() - cpu_start
    return images, seconds, cpu_seconds, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def main(images: int = 120_000, formats: str = ",".join(WRITERS)) -> None:
    if unknown := set(formats.split(",")) - set(WRITERS):
        raise typer.BadParameter(f"{', '.join(unknown)}: choose from {', '.join(WRITERS)}.")
    print("| Format | Images | Seconds | CPU seconds | Peak MB |\n|---|---|---|---|---|")
    # A fork server starts small, so the peak that its children inherit is not this process's.
    context = multiprocessing.get_context("forkserver")
    with ProcessPoolExecutor(1, context) as pool:
        pool.submit(int).result()
    with tempfile.TemporaryDirectory() as folder:
        labels = write_images(Path(folder), images)
        for name in formats.split(","):
            path = WRITERS[name](Path(folder), labels)
            with ProcessPoolExecutor(1, context) as pool:
                count, seconds, cpu_seconds, peak = pool.submit(measure, path).result()
            print(f"| {name} | {count:,} | {seconds:.1f} | {cpu_seconds:.1f} | {peak:.0f} |")


if __name__ == "__main__":
    typer.run(main)
