"""What every command promises: a light start, one-line mistakes, and a function behind it."""

import importlib
import inspect
import json

import pytest

from tests.runtime import toy
from tests.runtime.toy import assert_one_line_error
from yoloship import Detector, YoloshipError, __version__
from yoloship.cli.main import COMMANDS
from yoloship.model.load import load_model
from yoloship.workflows import detect

HEAVY = {"numpy", "torch", "onnx", "onnxruntime", "cv2", "PIL", "numba", "cuda", "fastapi", "av"}
LIST_MODULES = """
import atexit
atexit.register(lambda: print(*{name.partition(".")[0] for name in sys.modules}, file=sys.stderr))
from yoloship.cli.main import main
main()
"""


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))  # `auto` then opens each backend
    toy.write_picture(tmp_path / "photo.png")
    return tmp_path


def test_help_imports_nothing_heavy():
    result = toy.run_python(LIST_MODULES, "--help")

    imported = set(result.stderr.split())
    assert (result.returncode, imported & HEAVY) == (0, set())
    assert "typer" in imported
    assert all(name in result.stdout for name in COMMANDS)


def test_running_an_onnx_file_imports_no_torch_and_prints_only_json(folder):
    model = toy.write_onnx(folder)

    result = toy.run_python(LIST_MODULES, "detect", model, folder / "photo.png", "--json")

    imported = set(result.stderr.splitlines()[-1].split())
    assert {"onnxruntime", "openvino"} <= imported
    assert not imported & {"torch", "numba", "tensorrt_rtx", "matplotlib", "fastapi"}
    assert len(json.loads(result.stdout)["detections"]) > 0


def test_a_run_has_telemetry_off_and_neither_connects_nor_starts_a_program(folder):
    code = """
import os
os.environ.pop("ORT_DISABLE_TELEMETRY", None)
def watch(event, arguments):
    if event == "import" and arguments[0] == "onnxruntime":
        print("telemetry off:", os.environ.get("ORT_DISABLE_TELEMETRY"))
    if event.startswith(("socket.", "subprocess.", "os.system", "os.exec", "os.posix_spawn")):
        print(event)
    if event == "import" and "telemetry" in arguments[0]:
        print(arguments[0])
sys.addaudithook(watch)
from yoloship import Detector
Detector(sys.argv[1])(sys.argv[2])
"""
    result = toy.run_python(code, toy.write_onnx(folder), folder / "photo.png")

    assert (result.returncode, result.stdout) == (0, "telemetry off: 1\n")


@pytest.mark.parametrize(
    ("write", "arguments", "absent", "extra"),
    [
        (toy.write_onnx, ["bench"], "onnxruntime", "cpu"),
        (toy.write_checkpoint, ["export"], "torch", "export"),
    ],
    ids=["cpu", "export"],
)
def test_a_missing_extra_gives_its_install_command(folder, write, arguments, absent, extra):
    result = toy.run_cli(*arguments, write(folder), without=[absent, "openvino"])

    outcome = result.returncode, result.stdout, result.stderr
    assert_one_line_error(outcome, absent, f'pip install ".[{extra}]"')


@pytest.mark.parametrize(("command", "extra"), [("train", "train"), ("demo", "cpu,train")])
def test_the_install_command_covers_the_whole_job(folder, command, extra):
    result = toy.run_cli(command, "--out", folder / "run", without=["torch"])

    assert f'pip install ".[{extra}]"' in result.stderr


@pytest.mark.parametrize("command", ["bench", "export", "parity"])
@pytest.mark.parametrize("suffix", [".onnx", ".engine", ".safetensors", ".pt", ".txt"])
@pytest.mark.parametrize("state", ["absent", "empty", "junk", "folder"])
def test_an_unusable_model_is_one_line_that_names_it(cli, folder, command, suffix, state):
    path = folder / f"模型{suffix}"
    if state == "folder":
        path.mkdir()
    elif state != "absent":
        path.write_bytes(b"<html>Not found</html>" * (state == "junk"))
    options = {"bench": ["--source", "photo.png"], "export": ["--out", "new.onnx"]}

    result = cli(command, path.name, *options.get(command, []))

    assert_one_line_error(result, path.name, status=2 if command == "parity" else 1)


@pytest.mark.parametrize(
    "arguments",
    [["bench"], ["bench", "m.onnx", "--batch", "two"], ["eval", "m.onnx"], ["detct"]],
    ids=" ".join,
)
def test_a_mistyped_command_line_exits_with_2_and_a_hint(cli, arguments):
    code, out, err = cli(*arguments)

    assert (code, out) == (2, "")
    assert "for help" in err


@pytest.mark.parametrize("name", COMMANDS)
def test_each_command_has_help(cli, name):
    code, out, _ = cli(name, "--help")

    assert code == 0
    assert f"yoloship {name}" in out


@pytest.mark.parametrize(
    ("name", "package"),
    [
        *[(name, "export") for name in ("export", "parity")],
        *[(name, "workflows") for name in ("eval", "bench", "doctor")],
    ],
)
def test_a_command_is_a_function_with_the_same_arguments_and_defaults(name, package):
    options = inspect.signature(importlib.import_module(f"yoloship.cli.{name}").command).parameters
    function = getattr(importlib.import_module(f"yoloship.{package}"), name)
    taken = dict(inspect.signature(function).parameters)
    if taken.pop("model_options", None):
        taken = dict(inspect.signature(Detector).parameters) | taken

    assert options.keys() - {"json"} == taken.keys()
    assert all((options[key].default or None) == (taken[key].default or None) for key in taken)


def test_the_version_prints_alone(cli):
    assert cli("--version") == (0, f"{__version__}\n", "")


@pytest.mark.parametrize(
    ("option", "cause"),
    [({"names": ["a"]}, "names takes a file's path"), ({"precision": "half"}, "Unknown precision")],
    ids=["names", "precision"],
)
def test_a_python_argument_of_the_wrong_kind_is_explained(folder, option, cause):
    with pytest.raises(YoloshipError, match=cause):
        Detector(toy.write_onnx(folder), **option)


def test_python_takes_the_formats_as_the_command_line_writes_them(folder):
    detect(toy.write_onnx(folder), "photo.png", out="out", save="jsonl,drawings")

    assert {"photo.png", "detections.jsonl"} <= {path.name for path in (folder / "out").iterdir()}


def test_an_exported_file_is_refused_as_weights_with_the_remedy(folder):
    with pytest.raises(YoloshipError, match="the file that it was exported from"):
        load_model(toy.write_onnx(folder))


def test_a_count_of_a_numbered_class_is_not_two_bare_numbers(cli, folder):
    model = toy.write_onnx(folder)
    (folder / "numbers.txt").write_text("\n".join(map(str, range(len(Detector(model).names)))))

    assert " of class " in cli("detect", model, "photo.png", "--names", "numbers.txt")[1]
