"""Results outlast later runs, other runs, interruptions and a full disk."""

import json
import os
import shutil
import signal
import subprocess
import sys
from contextlib import closing, contextmanager
from itertools import islice
from pathlib import Path

import pytest
from pycocotools.coco import COCO

from tests.media.cameras import rtsp_camera
from tests.media.clips import number_in, small_onnx, write_clip
from tests.media.test_video import read
from tests.workflows.test_detect import EVERYTHING, photos, rows, saved
from yoloship import Detector
from yoloship.errors import ModelError
from yoloship.workflows.detection import detect_each

# Past this size, a write takes what fits and then fails, as on a full disk.
LIMITED = """
import resource, sys
from yoloship.cli.main import main
if size := int(sys.argv[1]):
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, size))
main(["detect", *sys.argv[2:], "--backend", "onnxruntime", "--out", "out", "--json"])
"""


@pytest.fixture
def run(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(*arguments, save=EVERYTHING, out="out"):
        return cli("detect", small_onnx(), *arguments, "--out", out, "--save", save)

    return run


@contextmanager
def process_of(*arguments, file_size=0, hang_up=signal.SIG_DFL):
    with subprocess.Popen(
        [sys.executable, "-c", LIMITED, str(file_size), small_onnx(), *map(str, arguments)],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        env=os.environ | {"PYTHONPATH": str(Path(__file__).parents[2])},
        preexec_fn=lambda: signal.signal(signal.SIGHUP, hang_up),
    ) as process:
        try:
            yield process
        finally:
            process.kill()


def contents(folder="out"):
    return {name: Path(folder, name).read_bytes() for name in saved(folder)}


def lines():
    return rows(Path("out/detections.jsonl").read_text())


def stop_after(count, *sources, **options):
    results = detect_each(small_onnx(), sources, out="out", save=EVERYTHING, **options)
    with closing(results):
        assert len(list(islice(results, count))) == count


def test_runs_one_after_another_leave_what_one_run_of_all_would(run):
    photos("a.jpg", "b.png")
    write_clip("clip.mp4", 3)
    run("a.jpg", "--conf", 1)

    for source in "b.png", "clip.mp4", "a.jpg":
        assert run(source)[0] == 0

    run("b.png", "clip.mp4", "a.jpg", out="at-once")
    assert contents() == contents("at-once")
    assert len(lines()) == len(COCO("out/coco.json").imgs) == 5


@pytest.mark.parametrize("save", EVERYTHING.split(","))
@pytest.mark.parametrize("second", ["y/a.jpg", "x/a.png", "y/A.jpg"])
def test_another_input_of_the_same_name_stops_the_run_first(run, save, second):
    photos("x/a.jpg", second)
    run("x/a.jpg", save=save)
    before = contents()

    code, out, err = run(second, save=save)

    assert (code, out, contents()) == (1, "", before)
    assert f"holds the results of {Path('x/a.jpg').resolve()}" in err


@pytest.mark.parametrize("order", [1, -1])
def test_a_video_and_pictures_of_another_run_never_share_labels(run, order):
    photos("stills/clip/000005.jpg")
    write_clip("clip.mp4", 2)
    first, second = ["stills", "clip.mp4"][::order]

    assert (run(first)[0], run(second)[0]) == (0, 1)


def test_a_name_is_free_once_its_results_are_deleted(run):
    photos("x/a.jpg", "y/a.jpg")
    run("x", save="drawings,jsonl")
    for name in saved():
        Path("out", name).unlink()

    assert run("y")[0] == 0


def test_an_input_is_known_again_by_another_path_and_after_its_project_moves(run):
    photos("old/in/a.jpg")
    run("old/in", out="old/out")
    shutil.move("old", "new")

    assert run(Path("new/in/a.jpg").resolve(), out="new/out")[0] == 0
    assert len(rows(Path("new/out/detections.jsonl").read_text())) == 1


def test_a_folder_from_before_inputs_were_listed_is_as_safe(run):
    photos("x/a.jpg", "y/a.jpg", "b.jpg")
    run("x")
    listed = (ledger := Path("out/.yoloship-outputs")).read_text().splitlines(keepends=True)
    ledger.write_text("".join(line for line in listed if "saved_as" not in line))

    assert [run(source)[0] for source in ("y", "b.jpg", "x")] == [1, 0, 0]
    assert [row["saved_as"] for row in lines()] == ["b", "a"]


@pytest.mark.parametrize("save", ["coco", "yolo"])
def test_other_classes_replace_all_labels_or_none(run, save):
    photos("a.jpg", "b.jpg")
    Path("names.txt").write_text("car\nbus\nvan\n")
    run("a.jpg", "b.jpg", save=save)
    before = contents()

    code, _, err = run("a.jpg", "--names", "names.txt", save=save)

    assert (code, "classes are not this model's" in err, contents()) == (1, True, before)
    assert run("a.jpg", "b.jpg", "--names", "names.txt", save=save)[0] == 0
    assert b"van" in b"".join(contents().values())


def test_a_rerun_with_other_classes_that_is_cut_short_leaves_no_label_of_the_old_ones(run):
    photos("a.jpg", "b.jpg")
    Path("names.txt").write_text("car\nbus\nvan\n")
    run("a.jpg", "b.jpg")
    before = contents()["coco.json"]

    stop_after(1, "a.jpg", "b.jpg", names="names.txt")

    assert (saved("out/labels"), contents()["coco.json"]) == ({"a.txt"}, before)


def test_of_two_runs_at_once_the_second_stops_first_and_no_line_is_lost(run):
    photos("a.jpg")
    write_clip("clip.mp4", 9)
    first = detect_each(small_onnx(), "clip.mp4", out="out")
    next(first)

    code, out, err = run("a.jpg")

    assert (code, out, "Another detect is writing" in err) == (1, "", True)
    assert (len(list(first)), run("a.jpg")[0], len(lines())) == (8, 0, 10)


@pytest.mark.parametrize("cause", ["stopped", "failed"])
def test_a_rerun_that_is_cut_short_replaces_no_complete_file(run, monkeypatch, cause):
    write_clip("clip.mp4", 40)
    run("clip.mp4")
    before, detect, calls = contents(), Detector.detect, iter(range(99))

    def detect_and_fail(*arguments):
        if next(calls) == 3:
            raise ModelError("NaN")
        return detect(*arguments)

    if cause == "stopped":
        stop_after(5, "clip.mp4", conf=1)
    else:
        monkeypatch.setattr(Detector, "detect", detect_and_fail)
        assert run("clip.mp4", "--conf", 1)[0] == 1

    assert saved() == before.keys()
    for name in "clip.mp4", "detections.jsonl", "coco.json":
        assert contents()[name] == before[name], name
    assert run("clip.mp4")[0] == 0


def test_a_run_that_is_cut_short_still_adds_its_new_inputs(run):
    write_clip("done.mp4", 2)
    write_clip("new.mp4", 40)
    run("done.mp4")
    before = contents()

    stop_after(5, "done.mp4", "new.mp4", conf=1)

    assert [(row["saved_as"], bool(row["detections"])) for row in lines()] == [
        *[("done", True)] * 2,
        *[("new", False)] * 3,
    ]
    assert (len(COCO("out/coco.json").imgs), len(read(Path("out/new.mp4")))) == (5, 3)
    assert contents()["done.mp4"] != before["done.mp4"]  # which this run did finish


def test_labels_of_frames_that_a_rerun_does_not_have_go(run):
    write_clip("clip.mp4", 9)
    write_clip("other.mp4", 9)
    run("clip.mp4", "other.mp4")
    Path("out/labels/clip/1st-notes.txt").touch()
    write_clip("clip.mp4", 2)

    assert run("clip.mp4")[0] == 0

    assert saved("out/labels/clip") == {"000000.txt", "000001.txt", "1st-notes.txt"}
    assert (len(saved("out/labels/other")), len(lines())) == (9, 11)


def recording(camera):
    frames = read(Path(f"out/rtsp-127-0-0-1-{camera.port}.mp4"))
    assert [frame.error for frame in frames] == [None] * len(frames)
    return [number_in(frame.pixels) for frame in frames]


@pytest.mark.parametrize(("save", "size"), [("drawings", 25_000), ("drawings,jsonl", 40_000)])
def test_a_full_disk_keeps_a_live_recording_and_its_lines(run, save, size):
    options = ["--conf", 1, "--save", save]
    with rtsp_camera() as camera, process_of(camera.url(), *options, file_size=size) as process:
        out, err = process.communicate(timeout=120)

    printed, shown = [row["frame"] for row in rows(out)], recording(camera)
    assert (process.returncode, "File too large" in err, "Traceback" in err) == (1, True, False)
    assert shown == printed[: len(shown)]
    if "jsonl" in save:
        assert [row["frame"] for row in lines()] == printed[: len(lines())]
        assert Path("out/detections.jsonl").stat().st_size > size - 300
    assert len(shown) > 20
    assert not [name for name in saved() if name.startswith(".")]


def test_a_full_disk_keeps_the_lines_of_a_file_too(run):
    write_clip("clip.mp4", 300)
    with process_of("clip.mp4", "--conf", 1, "--save", "jsonl", file_size=20_000) as process:
        _, err = process.communicate(timeout=120)

    assert (process.returncode, "detections.jsonl: File too large" in err) == (1, True)
    assert 100 < len(lines()) < 300
    assert (run("clip.mp4")[0], len(lines())) == (0, 300)


def test_a_closed_terminal_finishes_the_files_and_keeps_earlier_lines(run):
    photos("a.jpg")
    run("a.jpg")
    options = ["--conf", 1, "--save", "drawings,jsonl,coco"]
    with rtsp_camera() as camera, process_of(camera.url(), *options) as process:
        for _ in range(20):
            process.stdout.readline()
        process.send_signal(signal.SIGHUP)
        process.stdout.close()
        process.stderr.close()
        process.wait(60)

    photo, *frames = lines()
    assert (photo["saved_as"], len(frames) >= 20) == ("a", True)
    assert recording(camera) == [row["frame"] for row in frames]
    assert len(COCO("out/coco.json").imgs) == len(lines())


def test_under_nohup_a_run_goes_on(run):
    options = ["--conf", 1, "--max-frames", 30]
    with (
        rtsp_camera() as camera,
        process_of(camera.url(), *options, hang_up=signal.SIG_IGN) as process,
    ):
        process.stdout.readline()
        process.send_signal(signal.SIGHUP)
        process.communicate(timeout=60)

    assert (process.returncode, len(lines())) == (0, 30)


def test_a_killed_run_leaves_its_recording_and_the_next_run_removes_only_its_scraps(run):
    photos("a.jpg")
    with rtsp_camera() as camera, process_of(camera.url(), "--conf", 1) as process:
        times = (json.loads(line)["time"] for line in process.stdout)
        printed = next(n for n, time in enumerate(times) if time > 3 and n > 100)
    assert [name for name in saved() if "partial" in name] == []
    assert len(lines()) > printed - 10
    shown = recording(camera)
    assert shown == [row["frame"] for row in lines()][: len(shown)]

    write_clip("long.mp4", 3000, (64, 32), options={"preset": "ultrafast"})
    with process_of("long.mp4", "--conf", 1, "--save", "drawings") as process:
        while not any("partial" in name for name in saved()):
            assert process.stdout.readline()

    assert run("a.jpg", save="drawings")[0] == 0
    assert saved() == {"a.jpg", "detections.jsonl", f"rtsp-127-0-0-1-{camera.port}.mp4"}
