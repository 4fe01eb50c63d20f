"""A run begun with 0.1.0 resumes, though a new run would read its dataset differently."""

import json
import shutil
from functools import partial
from importlib import import_module

import pytest

from tests.data.builders import labelled_folder, write
from yoloship.data.load import open_dataset
from yoloship.train import folder


def with_copies(root):
    originals = labelled_folder(root, count=10, stem="a")
    for original, copy in zip(originals, labelled_folder(root, count=10, stem="b"), strict=True):
        shutil.copy(original, copy)


def with_a_class_called_train(root):
    for name in ("bus", "train"):
        labelled_folder(root / name, count=5, name=name, names=("bus", "train"))


def with_two_formats(root):
    labelled_folder(root, "VOC", 5, stem="old")
    labelled_folder(root, "YOLO", 5, stem="new")


def with_a_parent_category(root):
    labelled_folder(root, "COCO", 5, names=("pets", "cat"))
    content = json.loads((root / "_annotations.json").read_text())
    for category, parent in zip(content["categories"], ("none", "pets"), strict=True):
        category["supercategory"] = parent
    write(root / "_annotations.json", json.dumps(content))


# How each dataset's fingerprint starts in the training state that 0.1.0 wrote.
FINGERPRINTS = {
    with_copies: "a31543a4dc735fd8",
    with_a_class_called_train: "68242cdd0e2e0e67",
    with_two_formats: "8a4dbc9c08f928d0",
    with_a_parent_category: "d930ce3ccd47a4be",
}


@pytest.mark.parametrize("build", FINGERPRINTS)
def test_the_run_continues_with_the_images_and_classes_that_it_began_with(
    run, tmp_path, monkeypatch, caplog, build
):
    build(data := tmp_path / "data")
    with monkeypatch.context() as patch:
        earlier = partial(open_dataset, legacy=True)
        patch.setattr(import_module("yoloship.train.run"), "open_dataset", earlier)
        run(data=data, epochs=1)
    assert folder.load_run(tmp_path / "run")[1].plan.data_sha256.startswith(FINGERPRINTS[build])

    assert len(run(data=data, resume=True, epochs=2).history) == 2
    assert "continues with the images and classes that it began with" in caplog.text
