"""What a program that loads our files needs of an export, and the parts that they share.

A host's layout is a tail on a `decoded` ONNX file; `onnx_file.remove_host` takes it off. Tails use
only operators that read the same from opset 11 on, so that other tools' files fit too, and every
output has a fixed size, as TensorRT and Triton's batcher need.
"""

import unicodedata
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx
from onnx import TensorProto, helper

from yoloship.artefact.manifest import BOX_FIELDS, BatchRange, Manifest, Precision
from yoloship.artefact.onnx_file import (
    HOST_INPUT,
    HOST_PREFIX,
    HOST_TABLE,
    SHADOWED_SUFFIX,
    opset_of,
)
from yoloship.artefact.onnx_graph import OnnxBuilder, rename_values
from yoloship.artefact.records import Target
from yoloship.errors import ModelError, YoloshipError
from yoloship.export.source import SourceModel
from yoloship.runtime.decode import OBJECTNESS, Floats

MIN_OPSET = 11
_NOT_TEXT = ("Cc", "Cn", "Cs", "Zl", "Zp")  # controls, unassigned codes and line separators


class Tensor(NamedTuple):
    name: str
    shape: tuple[int, ...]  # without the batch axis
    type: int = TensorProto.FLOAT


class Deployment:
    """One program that loads our files. The constraints here are those of most."""

    layout: str

    def tensors(self, manifest: Manifest) -> list[Tensor]:
        """The input and then the outputs, as the host sees them."""
        raise NotImplementedError

    def write_tail(self, tail: "Tail") -> list[str]:
        """Return the values that become the outputs."""
        raise NotImplementedError

    def expected_outputs(self, table: Floats, manifest: Manifest) -> list[list[np.ndarray]]:
        """Each way that one image's outputs may be, from its decoded table."""
        raise NotImplementedError

    def side_files(self, model: Path, manifest: Manifest) -> dict[Path, str]:
        raise NotImplementedError

    def check_engine(self) -> None:
        raise YoloshipError(
            f"--layout {self.layout} is for --format onnx: that host builds its own engine."
        )

    def target(self, precision: Precision, asked: Target | None) -> Target | None:
        """Whose kernels a quantised file is laid out for."""
        return asked

    def batch(self, source: SourceModel, asked: BatchRange | None) -> BatchRange | None:
        """None keeps the source's."""
        return asked

    def append_to(self, proto: onnx.ModelProto, manifest: Manifest) -> None:
        """Give `proto` this host's input and outputs. The network's nodes stay whole."""
        if (opset := opset_of(proto)) < MIN_OPSET:
            raise ModelError(
                f"--layout {self.layout} needs an ONNX file of opset {MIN_OPSET} or later, "
                f"not {opset}. Export the weights instead."
            )
        graph, tensors = proto.graph, self.tensors(manifest)
        public = [tensor.name for tensor in tensors]
        rename_values(graph, lambda name: name + SHADOWED_SUFFIX if name in public else name)
        outputs = dict(zip(self.write_tail(tail := Tail(manifest)), public[1:], strict=True))
        rename_values(tail.graph, lambda name: outputs.get(name, HOST_PREFIX + name))
        for node in tail.graph.node:
            node.name = HOST_PREFIX + node.name

        entry = helper.make_node("Identity", public[:1], [graph.input[0].name], HOST_INPUT)
        table = helper.make_node("Identity", [graph.output[0].name], [HOST_TABLE], HOST_TABLE)
        graph.node.insert(0, entry)
        graph.node.extend([table, *tail.graph.node])
        graph.initializer.extend(tail.graph.initializer)
        batch = "batch" if manifest.batch.dynamic else manifest.batch.max
        values = [helper.make_tensor_value_info(t.name, t.type, [batch, *t.shape]) for t in tensors]
        del graph.input[:], graph.output[:]
        graph.input.append(values[0])
        graph.output.extend(values[1:])


class Tail(OnnxBuilder):
    """The nodes from the decoded table, (batch, boxes, 5 + classes), to a host's outputs."""

    def __init__(self, manifest: Manifest) -> None:
        super().__init__(onnx.GraphProto())
        self.manifest = manifest

    def step(self, op_type: str, *inputs: str, **attributes: Any) -> str:
        return self.node(op_type, f"{len(self.graph.node)}.{op_type}", *inputs, **attributes)

    def fields(self, start: int, stop: int) -> str:
        return self.step(
            "Slice", HOST_TABLE.removeprefix(HOST_PREFIX), *map(self.integers, (start, stop, 2))
        )

    def corners(self) -> str:
        centre, half = (
            self.fields(0, 2),
            self.step("Mul", self.fields(2, 4), self.floats(0.5)),
        )
        low, high = self.step("Sub", centre, half), self.step("Add", centre, half)
        return self.step("Concat", low, high, axis=2)

    def scored(self, probabilities: str) -> str:
        objectness = self.fields(OBJECTNESS, BOX_FIELDS)
        if self.manifest.objectness_only:
            return objectness
        return self.step("Mul", objectness, probabilities)

    def best_class(self) -> tuple[str, str]:
        """Each box's score and class id, (batch, boxes, 1)."""
        classes = self.fields(BOX_FIELDS, self.manifest.fields)
        best = self.step("ArgMax", classes, axis=2, keepdims=1)
        if not self.manifest.objectness_only:
            classes = self.step("GatherElements", classes, best, axis=2)
        return self.scored(classes), best


def beside(model: Path, suffix: str) -> Path:
    return model.with_name(model.name + suffix)


def check_file_name(model: Path) -> None:
    if one_line(model.name) != model.name:
        raise YoloshipError(f"{model.name!r}: a config cannot hold that file name. Use --out.")


def one_line(text: str) -> str:
    return "".join(" " if unicodedata.category(c) in _NOT_TEXT else c for c in text).strip()


def label_lines(manifest: Manifest) -> list[str]:
    """Never empty and never two lines, either of which would shift every later class."""
    return [one_line(name) or str(index) for index, name in enumerate(manifest.names)]


def as_text(lines: list[str]) -> str:
    return "".join(f"{line}\n" for line in lines)
