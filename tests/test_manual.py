"""Run the demo, and then every `bash` and `python` block of the manual on what it made.

Blocks that need a GPU, a camera, a server or a user's own weights are fenced `console` or `py`.
"""

import re
import shlex
import shutil
from pathlib import Path

import pytest

from yoloship.media.writer import VideoWriter
from yoloship.runtime.images import load_image
from yoloship.workflows import demo

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
BRIEFLY = ["--epochs", "1", "--width", "0.125"]


def blocks_of(page):
    text = page.read_text(encoding="utf-8")
    return re.findall(r"^```(bash|python)\n(.*?)^```", text, re.MULTILINE | re.DOTALL)


@pytest.fixture(scope="module")
def demonstrated(tmp_path_factory):
    return demo(tmp_path_factory.mktemp("demo"))


@pytest.fixture
def users_folder(demonstrated, tmp_path, monkeypatch):
    made = demonstrated.folder
    shutil.copytree(made / "data", tmp_path / "dataset")
    shutil.copy(made / "run" / "best.safetensors", tmp_path)
    shutil.copy(demonstrated.onnx, tmp_path / "model.onnx")
    photos = sorted((made / "data" / "JPEGImages").glob("val_*"))[:5]
    shutil.copy(photos[0], tmp_path / "photo.jpg")
    writer = VideoWriter(tmp_path / "clip.mp4")
    for index, photo in enumerate(photos):
        writer.write(load_image(photo), index / 10)
    writer.close()
    monkeypatch.chdir(tmp_path)


def test_the_demo_learns_exports_and_leaves_pictures(demonstrated):
    assert demonstrated.ap50 > 0.95
    assert demonstrated.engine.stat().st_size > 0
    assert len(list(demonstrated.pictures.glob("*.jpg"))) == 8


@pytest.mark.parametrize("page", [*filter(blocks_of, PAGES)], ids=lambda page: page.stem)
@pytest.mark.usefixtures("users_folder")
def test_a_pages_commands_and_examples_run(page, cli):
    for language, code in blocks_of(page):
        if language == "python":
            exec(compile(code, str(page), "exec"), {"__name__": "__main__"})
            continue
        for line in code.replace("\\\n", "").splitlines():
            program, *arguments = shlex.split(line, comments=True)
            assert program == "yoloship", line
            status, _, errors = cli(*arguments, *(BRIEFLY if arguments[0] == "train" else []))
            assert status == 0, f"{line}\n{errors}"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_a_pages_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            titles = re.findall(r"^#+ (.*)", path.read_text("utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", t).lower().replace(" ", "-") for t in titles]
