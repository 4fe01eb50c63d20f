"""Small files that ask for unbounded work are refused, under a cap on memory and CPU time."""

import json
import re
import subprocess
import sys
import zipfile

import numpy as np
import pytest
from safetensors.numpy import save_file

from tests.data.builders import LINE, coco_json, voc_object, voc_set, voc_xml, write, yolo_set
from tests.model.samples import CFG, YAML
from tests.support import manifest_of

INSPECT_UNDER_A_CAP = """
import json, resource, sys
import yoloship.model.load, yoloship.workflows.inspect_data
from yoloship.errors import YoloshipError
from yoloship.workflows import inspect

with open("/proc/self/statm") as file:
    mapped = int(file.read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (mapped + (256 << 20),) * 2)
resource.setrlimit(resource.RLIMIT_CPU, (30, 30))
for path in sys.argv[1:]:
    try:
        said = str(inspect(path))
    except YoloshipError as error:
        said = str(error)
    print(json.dumps(said[-1000:]), flush=True)
"""


def levels(form, first, reference):
    """Twelve levels that each refer nine times to the one before."""
    return first + "".join(form.format(i, reference.format(i - 1) * 9) for i in range(1, 12))


ALIASES = levels("a{0}: &a{0} [{1}]\n", "a0: &a0 x\n", "*a{},")
MERGES = levels("a{0}: &a{0} {{<<: [{1}]}}\n", "a0: &a0 {x: 1}\n", "*a{},")
ENTITIES = "<!DOCTYPE a [" + levels('<!ENTITY a{} "{}">', '<!ENTITY a0 "x">', "&a{};") + "]>"
DEEP_JSON = '{"x":' + "[" * 100_000


def data_yaml(text):
    return lambda folder: yolo_set(folder, LINE, yaml=text)


def model_file(name, text):
    return lambda folder: write(folder / name, text)


def sparse_json(folder):
    with write(folder / "labels.json", "").open("r+b") as file:
        file.truncate(3 << 30)
    return folder / "labels.json"


def zip_bomb(folder):
    with zipfile.ZipFile(folder / "net.pt", "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        archive.writestr("net/data.pkl", b"\x80\x02}.")
        archive.writestr("net/data/0", bytes(80 << 20))
    return folder / "net.pt"


def deep_checkpoint(folder):
    metadata = {"yoloship.manifest": manifest_of().to_json(), "yoloship.graph": DEEP_JSON}
    save_file({"a": np.zeros(1)}, folder / "net.safetensors", metadata)
    return folder / "net.safetensors"


CASES = {
    "data aliases": (data_yaml(f"{ALIASES}train: images\nnames: *a11"), "250,000 values"),
    "data values": (data_yaml("train: images\nnames: [" + "a," * 2_000_000), "250,000 values"),
    "data path": (data_yaml(f"train: {'a/' * 100_000}\nnames: [a]"), "is not found"),
    "label lines": (lambda to: yolo_set(to, "0 .5 .5 1 1\n" * 50_001), "50,000 lines"),
    "label bytes": (lambda to: yolo_set(to, "x\n" * (5 << 20)), "over the limit of 8,388,608"),
    "entities": (lambda to: voc_set(to, ENTITIES + voc_xml(voc_object("&a11;"))), "entity"),
    "open comments": (
        lambda to: voc_set(to, voc_xml(f"<![CDATA[{'<!--' * 200_000}]]>", "<object/>")),
        "needs a <name>",
    ),
    "deep JSON": (model_file("labels.json", DEEP_JSON), "not COCO labels"),
    "huge JSON": (sparse_json, "over the limit of 2,147,483,648"),
    "classes": (
        lambda to: write(
            to / "a.json", coco_json([], categories=dict.fromkeys(range(100_001), "a"))
        ),
        "100,001 classes is over the limit",
    ),
    "model aliases": (model_file("net.yaml", ALIASES + YAML), "250,000 values"),
    "model merges": (model_file("net.yaml", MERGES + YAML), "250,000 values"),
    "pool": (model_file("net.cfg", CFG.replace("size=2", "size=999999")), ":15: size.* of 255"),
    "dilation": (model_file("net.cfg", CFG.replace("pad=1", "pad=1\ndilation=9999")), ":12: .*255"),
    "filters": (
        model_file("net.cfg", CFG.replace("[maxpool]", "[conv]\nfilters=99999\n" * 2 + "[max]")),
        "500,000,000 weights",
    ),
    "zip bomb": (zip_bomb, "20 times its size"),
    "deep checkpoint": (deep_checkpoint, "damaged checkpoint"),
}


@pytest.fixture(scope="module")
def said(tmp_path_factory):
    """What `inspect` says of each case. They share a process, which takes longer to start."""
    paths = [str(make(tmp_path_factory.mktemp("limit"))) for make, _ in CASES.values()]
    command = [sys.executable, "-c", INSPECT_UNDER_A_CAP, *paths]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    lines = result.stdout.splitlines()
    assert result.returncode == 0, f"{list(CASES)[len(lines)]}: {result.stderr[-1000:]}"
    return dict(zip(CASES, map(json.loads, lines), strict=True))


@pytest.mark.skipif(sys.platform != "linux", reason="the cap on memory is Linux's")
@pytest.mark.parametrize("case", CASES)
def test_input_past_a_limit_is_refused_with_its_cause(said, case):
    assert re.search(CASES[case][1], said[case])
