"""Folders that threads make at once, locks, and what killed writers leave."""

import os
import time
from pathlib import Path

import pytest

from tests.runtime.toy import run_python
from yoloship.errors import YoloshipError
from yoloship.files import locked, make_folder, remove_abandoned, staged, write_atomically

KILLED_WRITER = """
import os, pathlib
from yoloship.files import staged
with staged(pathlib.Path(sys.argv[1])) as temporary:
    temporary.write_text("half")
    os._exit(1)
"""


@pytest.mark.parametrize("looks_before", range(1, 4))
def test_another_thread_may_make_the_folder_between_any_two_looks(
    tmp_path, monkeypatch, looks_before
):
    folder, looks = tmp_path / "labels/clip", []

    def racing(look):
        def look_and_lose(path):
            looks.append(answer := look(path))
            if len(looks) == looks_before:
                os.makedirs(folder, exist_ok=True)  # noqa: PTH103
            return answer

        return look_and_lose

    with monkeypatch.context() as patch:
        for name in "exists", "is_dir":
            patch.setattr(Path, name, racing(getattr(Path, name)))
        make_folder(folder)

    assert (folder.is_dir(), len(looks) >= looks_before) == (True, True)


def test_a_file_in_a_folders_place_is_named(tmp_path):
    (tmp_path / "a").touch()

    with pytest.raises(NotADirectoryError, match="where a folder is needed"):
        make_folder(tmp_path / "a/b")


def test_the_next_write_removes_what_a_killed_writer_left(tmp_path):
    run_python(KILLED_WRITER, tmp_path / "model.onnx")
    assert len(list(tmp_path.iterdir())) == 1

    write_atomically(tmp_path / "other.txt", b"")

    assert [path.name for path in tmp_path.iterdir()] == ["other.txt"]


def test_a_partial_file_stays_while_its_writer_may_live(tmp_path):
    old = [".0123456789ab.partial.mp4", ".0123456789ab-00000000-1.partial"]
    recent = [".ba9876543210.partial.mp4", ".ba9876543210-00000000-999999999.partial.txt"]
    users = ["download.partial", ".notes.partial.txt"]
    with staged(tmp_path / "ours.txt") as ours:
        for name in *old, *recent, *users, ours.name:
            (tmp_path / name).touch()
            if name not in recent:
                os.utime(tmp_path / name, (time.time() - 2 * 86_400,) * 2)
        remove_abandoned(tmp_path)

    assert {path.name for path in tmp_path.iterdir()} == {*recent, *users, "ours.txt"}


def test_a_lock_has_one_holder_and_leaves_nothing(tmp_path):
    for _ in range(2):
        with locked(tmp_path / "lock", "first"):
            for _ in range(2):
                with pytest.raises(YoloshipError, match="busy"), locked(tmp_path / "lock", "busy"):
                    pass

    assert not list(tmp_path.iterdir())
