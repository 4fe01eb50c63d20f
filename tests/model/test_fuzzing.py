"""Whatever is done to a file, it opens or gives a ModelError that names it."""

import os
import random
import re
import zipfile

import onnx
import pytest
from safetensors import safe_open
from safetensors.numpy import save

from tests.model import samples
from tests.model.test_foreign_onnx import write_onnx
from tests.model.test_stored_formats import STORED
from yoloship.errors import ModelError
from yoloship.model.load import load_model
from yoloship.workflows.inspect_model import inspect_model

ROUNDS = int(os.environ.get("FUZZ_ROUNDS", 300))
SEED = int(os.environ.get("FUZZ_SEED", 0))
WORDS = ["", "0", "1", "2", "3", "-1", "-9", "77", "1e99", ".nan", "9" * 5000, "0.5", "x", "é"]
WORDS += ["[", "]", "[]", "{}", ",", "\n", "=", ":", "None", "true", "*a", "\0", "2001-13-45"]


def with_other_words(text, chance):
    words = re.findall(r"[\w.-]+|.|\n", text)
    for _ in range(chance.randint(1, 3)):
        words[chance.randrange(len(words))] = chance.choice(chance.choice([WORDS, words]))
    return "".join(words).encode()


def with_other_bytes(content, chance):
    changed = bytearray(content)
    for _ in range(chance.randint(1, 3)):
        at = chance.randrange(len(changed) - 8)
        changed[at : at + chance.choice([1, 1, 1, 0, 7])] = chance.randbytes(1)
    return bytes(changed)


def fuzz(path, write, rounds=ROUNDS):
    chance, messages = random.Random(SEED), []
    for _ in range(rounds):
        write(chance)
        try:
            str(inspect_model(path, layers=True))
        except ModelError as error:
            messages.append(str(error))
    assert len(messages) > rounds / 10
    assert [message for message in messages if path.stem not in message] == []


@pytest.mark.parametrize(
    ("name", "text"),
    [("fuzzed.cfg", samples.CFG), ("fuzzed.yaml", samples.YAML)],
    ids=["cfg", "yaml"],
)
def test_changed_text_never_crashes_a_reader(tmp_path, name, text):
    path = tmp_path / name
    fuzz(path, lambda chance: path.write_bytes(with_other_words(text, chance)))


def test_changed_darknet_weights_never_crash_the_reader(tmp_path):
    path = samples.write_darknet_files(tmp_path)
    content = path.read_bytes()

    def write(chance):
        end = chance.choice([None, chance.randrange(40)])
        path.write_bytes(with_other_bytes(content, chance)[:end])

    fuzz(path, write)


@pytest.mark.parametrize("zipped", [True, False], ids=["zip", "legacy"])
def test_a_changed_state_dict_never_crashes_the_reader(tmp_path, zipped):
    model = load_model(samples.write_text(tmp_path / "fuzzed.yaml", samples.YAML))
    path = tmp_path / "fuzzed.pt"
    samples.save_state_dict(path, model.weights, _use_new_zipfile_serialization=zipped)
    content = path.read_bytes()

    fuzz(path, lambda chance: path.write_bytes(with_other_bytes(content, chance)))


def test_changed_pickled_modules_never_crash_the_reader(shared, tmp_path):
    with zipfile.ZipFile(shared / "reference/wongkinyiu/custom.pt") as archive:
        parts = {name: archive.read(name) for name in archive.namelist()}
    path = tmp_path / "fuzzed.pt"

    def write(chance):
        with zipfile.ZipFile(path, "w") as archive:
            for name, content in parts.items():
                changed = with_other_bytes(content, chance) if name.endswith(".pkl") else content
                archive.writestr(name, changed)

    fuzz(path, write, ROUNDS // 3)


def test_a_checkpoint_with_changed_metadata_never_crashes_the_reader(tmp_path):
    with safe_open(STORED / "model.safetensors", "numpy") as file:
        metadata, tensors = file.metadata(), {k: file.get_tensor(k) for k in list(file.keys())}
    path = tmp_path / "fuzzed.safetensors"

    def write(chance):
        key = chance.choice(["yoloship.graph", "yoloship.manifest"])
        changed = with_other_words(metadata[key], chance).decode()
        path.write_bytes(save(tensors, metadata | {key: changed}))

    fuzz(path, write)


def test_a_changed_foreign_onnx_file_never_crashes_its_report(tmp_path):
    proto = onnx.load(path := write_onnx(tmp_path))
    for tensor in proto.graph.initializer:  # so that most changes hit the structure
        tensor.raw_data = tensor.raw_data[:24]
    content = proto.SerializeToString()

    fuzz(path, lambda chance: path.write_bytes(with_other_bytes(content, chance)))
