"""A network of four convolutions that opens in milliseconds, as each kind of file."""

import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import msgspec
import numpy as np
import onnx
from PIL import Image

from tests.support import LEVELS
from yoloship.artefact.manifest import BatchRange, Canvas
from yoloship.export.onnx.writer import to_onnx
from yoloship.model import ops
from yoloship.model.builder import GraphBuilder
from yoloship.model.checkpoint import save_checkpoint
from yoloship.model.graph import INPUT, weight_shapes
from yoloship.model.passes.fuse import fuse
from yoloship.runtime.probe import structured_picture

NAMES = ("cat", "dog", "bird")


def toy_model(size="64x32", names=NAMES, levels=LEVELS, middle=lambda net, x: x, **manifest):
    """`middle` adds layers to the stem's 8 channels, at stride 8."""
    net, heads = GraphBuilder(), []
    x = net.add("stem.conv", ops.Conv(8, 8, 8), INPUT)
    x = middle(net, net.add("stem.act", ops.SILU, net.add("stem.bn", ops.BatchNorm(), x)))
    for index, level in enumerate(levels):
        if level.stride > net.stride(x):
            x = net.add(f"down{index}", ops.Conv(8, 2, 2, bias=True), x)
        head = ops.Conv(len(level.anchors) * (5 + len(names)), bias=True)
        heads.append((net.add(f"head{index}", head, x), level))
    model = net.build(heads, (), Canvas.parse(size), architecture="toy", names=names, **manifest)
    random, weights = np.random.default_rng(0), {}
    for key, shape in weight_shapes(model.graph, model.manifest.canvas).items():
        if len(shape) == 4:
            weights[key] = random.normal(0, 2 / np.sqrt(np.prod(shape[1:])), shape)
        else:
            centred = key.endswith(("bias", "mean"))
            weights[key] = random.uniform(*((-0.5, 0.5) if centred else (0.5, 1.5)), shape)
    return replace(model, weights={key: value.astype(np.float32) for key, value in weights.items()})


def with_weight(model, key, change):
    return replace(
        model, weights=model.weights | {key: change(model.weights[key]).astype(np.float32)}
    )


def write_checkpoint(folder, model=None, name="model.safetensors"):
    save_checkpoint(model or toy_model(), folder / name)
    return folder / name


def write_onnx(folder, model=None, layout="heads", batch="1", name="model.onnx"):
    """Written as it is, with no parity check."""
    model = model or toy_model()
    fused = fuse(model).with_manifest(batch=BatchRange.parse(batch), source_sha256=model.sha256())
    onnx.save(to_onnx(fused, layout), folder / name)
    return folder / name


def picture(variant=0, width=96, height=64):
    return structured_picture(Canvas(width, height), variant)


def write_picture(path, pixels=None):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray((picture() if pixels is None else pixels)[..., ::-1]).save(path)
    return path


def files_in(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def changed(struct, **fields):
    return msgspec.structs.replace(struct, **fields)


def run_python(code, *arguments, without=(), **environment):
    """Run code in a fresh process to which the packages in `without` look uninstalled."""
    hide = f"import sys; sys.modules.update(dict.fromkeys({tuple(without)!r}))\n"
    return subprocess.run(
        [sys.executable, "-c", hide + code, *map(str, arguments)],
        capture_output=True,
        encoding="utf-8",
        env=os.environ | environment,
        cwd=Path(__file__).parents[2],
        timeout=300,
    )


def run_cli(*arguments, **options):
    return run_python("from yoloship.cli.main import main; main()", *arguments, **options)


def assert_one_line_error(result, *words, status=1):
    """`result` is what the `cli` fixture returns."""
    code, out, err = result
    assert (code, out) == (status, ""), result
    errors = err[err.index("error: ") :]
    assert errors.count("\n") == 1, err
    assert all(str(word) in errors for word in words), err
