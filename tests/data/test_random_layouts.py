"""In any layout, every labelled image is used with its own labels, or is reported."""

import random
import shutil
from dataclasses import dataclass, field

import pytest

from tests.data.builders import FORMATS, picture, used_in_training, write, write_labels
from yoloship.data.load import open_dataset
from yoloship.errors import DataError
from yoloship.workflows.inspect_data import inspect_data

SEEDS = range(200)
CLASSES = ("bus", "car", "train")
SOURCES = ("bus", "train", "cam1", "cam2", "test_tubes", "train_station", "day 1", "valve")
SPLITS = (("train", "val"), ("train", "valid", "test"), ("train2017", "val2017"), ("train", "test"))


@dataclass
class Layout:
    truth: dict = field(default_factory=dict)  # the one object of each labelled image
    label_of: dict = field(default_factory=dict)
    set_aside: set = field(default_factory=set)  # by a `test` folder or a data.yaml
    in_doubt: bool = False  # a refusal is a right answer too


def random_folders(chance):
    sources, splits = chance.sample(SOURCES, chance.randint(2, 3)), chance.choice(SPLITS)
    if set(sources) <= {"train", "train_station", "test_tubes"}:  # that does read as splits
        sources.append("cam1")
    return chance.choice(
        [
            [(source,) for source in sources],
            [(split,) for split in splits],
            [*((split,) for split in splits), ("extra",)],
            [(split, source) for split in splits for source in sources],
            [(site, split) for site in ("north", "south") for split in splits],
        ]
    )


def write_layout(root, seed):
    chance, layout = random.Random(seed), Layout()
    folders, format = random_folders(chance), chance.choice(FORMATS)
    apart = chance.choice([None, "above", "below"]) if format in FORMATS[:3] else None
    stray = chance.choice(folders) if chance.random() < 0.2 else None
    same_names, shuffled = chance.random() < 0.5, chance.random() < 0.5
    described = format == "YOLO" and not shuffled and chance.random() < 0.5
    homes = []
    for number, parts in enumerate(folders):
        images, labels = (
            root.joinpath(*{None: parts, "above": (kind, *parts), "below": (*parts, kind)}[apart])
            for kind in ("images", "labels")
        )
        objects = {}
        for index in range(4):
            left = 1 + len(layout.truth)  # no two images have the same box
            image = picture(images / f"{'' if same_names else f'{number}_'}{index}.jpg")
            objects[image.name] = chance.choice(CLASSES), [left, 10, left + 20, 30]
            layout.truth[image] = [objects[image.name][0], *objects[image.name][1]]
        own = chance.choice(FORMATS) if parts == stray else format
        layout.in_doubt |= own != format
        names = tuple(chance.sample(CLASSES, 3)) if shuffled else CLASSES
        files = write_labels(own, labels, objects, names)
        members = [images / name for name in objects]
        layout.label_of |= dict(zip(members, files * (4 // len(files)), strict=True))
        if "test" in parts or (described and number > 1):
            layout.set_aside.update(members)
        homes.append(images.relative_to(root))
        if chance.random() < 0.2:
            picture(images / "unlabelled.jpg")
        if chance.random() < 0.3:
            members[0].unlink()
            del layout.truth[members[0]]
        if chance.random() < 0.2:
            shutil.copy(members[1], members[2])
    if described:
        write(root / "data.yaml", f"train: {homes[0]}\nval: {homes[1]}\nnames: {list(CLASSES)}")
    if chance.random() < 0.3:
        picture(root / "plot.png")
        write(root / "README.txt", "Taken in May")
    return layout


@pytest.mark.parametrize("seed", SEEDS)
def test_every_labelled_image_is_used_with_its_own_labels_or_is_reported(tmp_path, seed):
    root = tmp_path / "data"
    layout = write_layout(root, seed)

    try:
        used = used_in_training(root)
    except DataError:
        if layout.in_doubt:
            return
        raise

    for image, boxes in used.items():
        assert boxes == ([layout.truth[image]] if image in layout.truth else []), image
    assert set(layout.truth) - layout.set_aside <= set(used)
    dataset = open_dataset(root)
    read = {path for name in dataset.split_names for path in dataset.read(name)[0].paths}
    reported = {fault.file for fault in inspect_data(root, size=64).faults}
    assert {*root.rglob("*.jpg"), *root.rglob("*.png")} <= read | reported
    assert all(image in read or label in reported for image, label in layout.label_of.items())
