"""`yoloship detect`: what it prints and saves."""

import errno
import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from pycocotools.coco import COCO

from tests.media.cameras import closed_port, rtsp_camera
from tests.media.clips import decoded, number_in, picture, small_onnx, write_clip
from yoloship import Detector, annotate
from yoloship.data.load import open_dataset
from yoloship.media.writer import VideoWriter
from yoloship.workflows import detect

EVERYTHING = "drawings,jsonl,coco,yolo"


@pytest.fixture
def run(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return lambda *arguments: cli("detect", small_onnx(), *arguments)


def photos(*names):
    for number, name in enumerate(names):
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(picture(number, 96 + 8 * number)).save(name)


def rows(text):
    return [json.loads(line) for line in text.splitlines()]


def saved(folder="out"):
    files = [path for path in Path(folder).rglob("*") if path.is_file()]
    return {path.relative_to(folder).as_posix() for path in files} - {".yoloship-outputs"}


def boxes(row):
    return np.array([each["xyxy"] for each in row["detections"]])


def test_json_is_a_line_an_image_and_a_line_a_frame(run):
    photos("a.jpg")
    write_clip("clip.mp4", [0, 0.1, 0.5])

    code, out, _ = run("a.jpg", "clip.mp4", "--json")

    photo, *frames = rows(out)
    assert code == 0
    assert photo == {"source": "a.jpg", **Detector(small_onnx())("a.jpg").to_dict()}
    assert [(each["frame"], each["time"]) for each in frames] == [(0, 0), (1, 0.1), (2, 0.5)]


def test_one_bad_image_is_reported_and_the_others_are_saved(run):
    photos("in/a.jpg", "in/b.jpg", "in/c.jpg")
    os.truncate("in/b.jpg", 700)

    code, out, err = run("in", "--out", "out", "--json")

    assert code == 1
    assert "b.jpg: " in err
    assert len(rows(out)) == len(rows(Path("out/detections.jsonl").read_text())) == 2
    assert saved() == {"a.jpg", "c.jpg", "detections.jsonl"}


@pytest.mark.parametrize(
    ("options", "settings"),
    [
        (["--classes", "Dog, 2"], {"classes": [1, 2]}),
        (["--classes", "cat", "--classes", "dog"], {"classes": [0, 1]}),
        (["--class-conf", "cat=1,dog=0.1"], {"class_conf": {0: 1, 1: 0.1}}),
        (["--agnostic"], {"agnostic": True}),
    ],
)
def test_filters_on_the_command_line_are_those_of_the_detector(run, options, settings):
    photos("a.png")
    detector = Detector(small_onnx())

    (row,) = rows(run("a.png", "--json", "--iou", 0.1, *options)[1])

    assert row["detections"] == detector("a.png", iou=0.1, **settings).to_dict()["detections"]
    assert row["detections"] not in ([], detector("a.png", iou=0.1).to_dict()["detections"])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--classes cow --out out", "no class 'cow'"),
        ("--class-conf cat", "NAME=CONF"),
        ("--class-conf cat=50", "between 0 and 1"),
        ("--save coco", "give --out"),
        ("--save voc --out out", "Cannot save 'voc'"),
        ("--out a.png", "is a file"),
        ("--max-frames 0", "must be positive"),
    ],
)
def test_a_wrong_option_is_one_message_and_writes_nothing(run, options, message):
    photos("a.png")

    code, out, err = run("a.png", *options.split())

    assert (code, out) == (1, "")
    assert message in err.splitlines()[-1]
    assert saved(".") == {"a.png"}


def test_coco_and_yolo_files_hold_the_printed_boxes_and_open_as_datasets(run):
    photos("out/images/a.jpg", "out/images/é/b.png")

    printed = rows(run("out/images", "--out", "out", "--save", "coco,yolo", "--json")[1])

    coco = COCO("out/coco.json")
    assert [each["file_name"] for each in coco.dataset["images"]] == ["a.jpg", "é/b.png"]
    for image_id, (row, stem) in enumerate(zip(printed, ["a", "é/b"], strict=True), 1):
        names, listed = [each["name"] for each in row["detections"]], coco.imgToAnns[image_id]
        corner, size = np.hsplit(np.array([each["bbox"] for each in listed]), 2)
        np.testing.assert_allclose(np.hstack([corner, corner + size]), boxes(row))
        assert [coco.cats[each["category_id"]]["name"] for each in listed] == names

        table = np.loadtxt(f"out/labels/{stem}.txt")
        centre, size = np.hsplit(table[:, 1:] * ((row["width"], row["height"]) * 2), 2)
        corners = np.hstack([centre - size / 2, centre + size / 2])
        np.testing.assert_allclose(corners, boxes(row), atol=0.006)
        assert [Path("out/classes.txt").read_text().split()[int(i)] for i in table[:, 0]] == names

    as_coco = open_dataset("out/coco.json").evaluation_split(None)
    Path("out/coco.json").unlink()
    for split in as_coco, open_dataset("out").evaluation_split(None):
        assert split.names == ("cat", "dog", "bird")
        assert len(split.samples[0].xyxy) > 0


def test_a_video_is_saved_with_its_boxes_and_timing_and_a_label_file_a_frame(run):
    times = [0, 0.1, 0.15, 0.9]
    write_clip("clip.mkv", times, (320, 240))

    assert run("clip.mkv", "--out", "out", "--save", EVERYTHING, "--max-detections", 3)[0] == 0

    labels = {f"labels/clip/{index:06d}.txt" for index in range(4)}
    assert saved() == {"clip.mp4", "detections.jsonl", "coco.json", "classes.txt", *labels}
    assert [each["time"] for each in COCO("out/coco.json").dataset["images"]] == times
    assert [time for time, _ in decoded("out/clip.mp4")] == pytest.approx(times)
    plain, written = decoded("clip.mkv")[3][1], decoded("out/clip.mp4")[3][1].astype(int)
    expected = annotate(plain, Detector(small_onnx())(plain, max_detections=3))
    assert abs(written - expected).mean() < abs(written - plain).mean() * 0.7


def test_nothing_found_still_gives_valid_files(run):
    photos("a.jpg")

    _, out, _ = run("a.jpg", "--conf", 1, "--out", "out", "--save", EVERYTHING)

    assert out == "a.jpg: nothing\n"
    assert Path("out/labels/a.txt").read_text() == ""
    assert COCO("out/coco.json").dataset["annotations"] == []


def test_sources_with_one_name_get_outputs_of_their_own(run):
    photos("x/a.jpg", "x/A.png", "x/a-2.jpg", "y/a.jpg")
    write_clip("y/a.mkv", 1)
    write_clip("y/a.mp4", 1)

    run("x", "y", "--out", "out", "--save", "drawings,jsonl,yolo")

    names = {
        row["source"]: row["saved_as"] for row in rows(Path("out/detections.jsonl").read_text())
    }
    assert names == {
        **{"x/A.png": "x/A", "x/a-2.jpg": "x/a-2", "x/a.jpg": "x/a-3"},
        **{"y/a.jpg": "y/a", "y/a.mkv": "y/a-2", "y/a.mp4": "y/a-3"},
    }
    assert len(saved()) == 2 * 6 + 2


def test_a_video_and_pictures_taken_from_it_get_labels_of_their_own(run):
    photos("in/clip/000000.jpg")
    write_clip("in/clip.mp4", 1)

    run("in", "--out", "out", "--save", "yolo")

    assert saved() == {"classes.txt", "labels/clip/000000.txt", "labels/clip-2/000000.txt"}


@pytest.mark.parametrize("name", ["a.jpg", "a.mp4"])
def test_an_input_is_never_overwritten_even_if_detect_made_it(run, name):
    photos(name) if name == "a.jpg" else write_clip(name)
    run(name, "--out", "out")
    Path("link").symlink_to("out")

    for source, out in (name, "."), (f"out/{name}", "out"), ("out", "link"):
        before = Path(out, name).read_bytes()
        code, _, err = run(source, "--out", out)
        assert (code, "is an input" in err) == (1, True)
        assert Path(out, name).read_bytes() == before


def test_a_second_run_replaces_its_own_files_and_no_others(run):
    photos("in/a.jpg")
    write_clip("in/clip.mp4", 2)
    again = ("in", "--out", "in/out", "--save", EVERYTHING)
    first = run(*again)
    assert run(*again)[:2] == first[:2]
    assert first[0] == 0

    for name in "labels/clip/000001.txt", "labels/a.txt":
        (label := Path("in/out", name)).write_text("0 0.5 0.5 0.1 0.1\n")
        assert f"{name} would be overwritten" in run(*again)[2]
        assert label.read_text() == "0 0.5 0.5 0.1 0.1\n"

    photos("b.jpg", "in/out/b.jpg")
    assert "b.jpg would be overwritten" in run("b.jpg", "--out", "in/out")[2]


def test_a_camera_that_never_opens_is_an_error_that_keeps_earlier_results(run):
    photos("a.jpg")
    run("a.jpg", "--out", "out")
    with closed_port() as port:
        code, out, err = run(f"rtsp://me:secret@127.0.0.1:{port}/a", "--out", "out")

    assert (code, out) == (1, "")
    assert err.endswith(f"error: rtsp://127.0.0.1:{port}: gave no picture: Connection refused.\n")
    assert len(rows(Path("out/detections.jsonl").read_text())) == 1


def test_a_live_recording_is_never_replaced(run):
    with rtsp_camera() as camera:
        first, second = (run(camera.url(), "--out", "out", "--max-frames", n) for n in (3, 5))

    assert (first[0], second[0], "recorded live" in second[2]) == (0, 1, True)
    assert len(rows(Path("out/detections.jsonl").read_text())) == 3


def test_a_url_given_as_the_model_is_not_quoted(cli):
    code, _, err = cli("detect", "rtsp://me:secret@127.0.0.1/a", small_onnx())

    assert (code, "secret" in err, "comes first" in err) == (1, False, True)


def test_a_full_disk_keeps_the_files_of_the_last_run(run, monkeypatch):
    write_clip("clip.mp4", 30)
    run("clip.mp4", "--out", "out")
    before = {name: Path("out", name).read_bytes() for name in saved()}
    write = VideoWriter.write

    def write_until_full(writer, pixels, time):
        if time > 0.5:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        write(writer, pixels, time)

    monkeypatch.setattr(VideoWriter, "write", write_until_full)
    code, _, err = run("clip.mp4", "--out", "out", "--conf", 0.4)

    assert (code, "No space left" in err) == (1, True)
    assert {name: Path("out", name).read_bytes() for name in saved()} == before


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM])
def test_stopping_a_live_run_finishes_its_files_and_they_hold_no_password(tmp_path, stop):
    with rtsp_camera() as camera:
        camera.login = "admin:secret"
        options = ["--json", "--out", tmp_path, "--save", EVERYTHING, "--conf", "1"]
        command = ["-m", "yoloship", "detect", small_onnx(), camera.url(camera.login), *options]
        with subprocess.Popen(
            [sys.executable, *command],
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            # A shell's background jobs inherit a Ctrl-C that is ignored.
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        ) as process:
            try:
                printed = [process.stdout.readline() for _ in range(20)]
                process.send_signal(stop)
                _, err = process.communicate(timeout=60)
            finally:
                process.kill()

    assert (process.returncode, "Traceback" in err) == (130, False)
    lines = rows((tmp_path / "detections.jsonl").read_text())
    frames = decoded(tmp_path / f"rtsp-127-0-0-1-{camera.port}.mp4")
    assert len(lines) == len(frames) == len(COCO(tmp_path / "coco.json").imgs) >= 20
    assert [number_in(pixels) for _, pixels in frames] == [row["frame"] for row in lines]
    shown = np.array([time for time, _ in frames])
    assert shown - shown[0] == pytest.approx(
        np.array([r["time"] for r in lines]) - lines[0]["time"], abs=1e-4
    )
    contents = [(tmp_path / name).read_text("latin-1") for name in saved(tmp_path)]
    assert "secret" not in "".join([err, *printed, *saved(tmp_path), *contents])
    assert not any("partial" in name for name in saved(tmp_path))


def test_the_function_takes_the_options_of_the_command_and_keeps_no_pixels(tmp_path):
    clip = write_clip(tmp_path / "clip.mp4")

    results = detect(small_onnx(), clip, classes="dog", max_frames=5, out=tmp_path / "out")

    assert [(each.index, each.pixels) for each in results] == [(i, None) for i in range(5)]
    assert {int(label) for each in results for label in each.found.class_id} == {1}
    assert len(decoded(tmp_path / "out/clip.mp4")) == 5


def python(script, *arguments, **environment):
    command = [sys.executable, "-c", script, small_onnx(), *arguments]
    done = subprocess.run(command, capture_output=True, env=os.environ | environment, check=False)
    assert done.returncode == 0, done.stderr.decode()
    return done.stdout.decode()


def test_one_image_needs_nothing_heavy_and_prints_under_an_ascii_locale(tmp_path):
    photos(photo := tmp_path / "猫.jpg")
    script = """
import atexit, sys
from yoloship.cli.main import main
atexit.register(lambda: print(*sys.modules))
main(["detect", *sys.argv[1:]])
"""
    line, modules = python(script, photo, PYTHONIOENCODING="ascii").splitlines()

    assert "\\u732b.jpg: " in line
    assert not {"av", "torch", "numba", "supervision", "tqdm", "yaml"} & set(modules.split())


def test_a_script_that_ends_without_closing_its_loop_still_gets_its_files(tmp_path):
    script = """
import sys
from yoloship.workflows.detection import detect_each
results = detect_each(sys.argv[1], sys.argv[2], out=sys.argv[3])
next(results), next(results)
"""
    python(script, write_clip(tmp_path / "clip.mp4", 50), tmp_path / "out")

    assert saved(tmp_path / "out") == {"clip.mp4", "detections.jsonl"}
    assert len(decoded(tmp_path / "out/clip.mp4")) == 2


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_memory_is_flat_over_ten_thousand_frames(tmp_path):
    clip = write_clip(tmp_path / "long.mp4", 10_000, (64, 32), options={"preset": "ultrafast"})
    script = """
import os, pathlib, sys
from yoloship.workflows.detection import detect_each
formats = ["drawings", "jsonl", "coco"]
for result in detect_each(*sys.argv[1:3], out=sys.argv[3], save=formats, max_detections=2):
    if result.index in (1999, 9999):
        pages = pathlib.Path("/proc/self/statm").read_text().split()[1]
        print(int(pages) * os.sysconf("SC_PAGE_SIZE"))
"""
    warm, last = map(int, python(script, clip, tmp_path / "out").split())

    # The MP4 index takes some 100 bytes a frame; keeping results would take ten times that.
    assert last - warm < 8000 * 400
    assert len((tmp_path / "out/detections.jsonl").read_text().splitlines()) == 10_000


def test_a_folder_of_pictures_from_the_web_is_read_whole(run, shared):
    code, out, err = run(shared / "cases/pictures", "--json", "--out", "out")

    assert (code, len(rows(out))) == (0, 4)
    assert "passed over 1 (1 .docx)" in err
    assert saved() == {"browser.jpg", "frame.jpg", "plain.jpg", "web.jpg", "detections.jsonl"}
