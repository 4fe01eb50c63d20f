"""Describe any model: family, classes, anchors, size, parameters, GFLOPs and layers. No torch."""

import math
import textwrap
from collections import Counter
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from yoloship.artefact.manifest import Manifest
from yoloship.artefact.options import NO_OPTIONS, ModelOptions
from yoloship.artefact.reader import OnnxModel, artefact_kind, open_onnx, read_manifest
from yoloship.errors import ModelError
from yoloship.extras import explain_missing_extras
from yoloship.files import PathLike
from yoloship.model.graph import count_parameters, infer_shapes, multiply_adds, tensor_shapes
from yoloship.model.importers.darknet_sections import parse_sections
from yoloship.model.passes.fuse import fuse
from yoloship.text import printable, table

MAX_LISTED_NAMES = 100


class Layer(NamedTuple):
    name: str
    operator: str
    inputs: tuple[str, ...]
    shape: tuple[int, ...]  # of its result, without the batch axis; empty if unknown
    parameters: int


@dataclass(frozen=True)
class ModelReport:
    """Counts are None for an engine, whose plan hides them."""

    source: str
    format: str
    manifest: Manifest
    parameters: int | None = None  # as stored
    fused_parameters: int | None = None
    gflops: float | None = None  # twice the fused convolutions' multiply-adds, for one image
    layers: list[Layer] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    list_layers: bool = False  # in the text; `to_dict` always has them

    @property
    def family(self) -> str:
        name = self.manifest.architecture
        others = "darknet", "bubbliiiing", "anchor-free"
        return next((family for family in others if name.startswith(family)), "yolov7")

    def to_dict(self) -> dict[str, Any]:
        manifest = msgspec.json.decode(self.manifest.to_json())
        if manifest["engine"]:
            del manifest["engine"]["probe"]
        return {
            "kind": "model",
            "source": self.source,
            "format": self.format,
            "family": self.family,
            "classes": len(self.manifest.names),
            **manifest,
            "parameters": self.parameters,
            "fused_parameters": self.fused_parameters,
            "gflops": self.gflops,
            "layers": [layer._asdict() for layer in self.layers],
            "notes": self.notes,
        }

    def __str__(self) -> str:
        lines = [f"{'model':<14}{self.source} ({self.format})"]
        lines += [
            textwrap.fill(value, 100, initial_indent=f"{label:<14}", subsequent_indent=" " * 14)
            for label, value in self._facts()
        ]
        if self.list_layers and self.layers:
            rows = [
                (name, operator, "x".join(map(str, shape)), parameters, ", ".join(inputs))
                for name, operator, inputs, shape, parameters in self.layers
            ]
            lines += ["", table(["layer", "operator", "result", "parameters", "inputs"], rows)]
        return printable("\n".join(lines))

    def _facts(self) -> list[tuple[str, str]]:
        manifest, names = self.manifest, self.manifest.names
        more = ", ..." if len(names) > MAX_LISTED_NAMES else ""
        padding = f" with grey {manifest.pad_value}" if manifest.resize == "letterbox" else ""
        score = "objectness x class" if manifest.score_rule == "product" else "objectness alone"
        score = "the class's own" if self.family == "anchor-free" else score
        nms = f"evaluated with NMS at IoU {manifest.eval_iou:g}"
        facts = [
            ("architecture", manifest.architecture),
            ("classes", f"{len(names)}: {', '.join(names[:MAX_LISTED_NAMES])}{more}"),
            ("input", f"{manifest.canvas} RGB, {manifest.resize}{padding}"),
            ("score", f"{score}; {'needs no NMS' if manifest.nms_free else nms}"),
        ]
        for level in manifest.levels:
            anchors = " ".join(f"{width:g},{height:g}" for width, height in level.anchors)
            rule = f"{level.size_rule} sizes, centre scale {level.scale_xy:g}"
            facts.append((f"stride {level.stride}", f"anchors {anchors} ({rule})"))
        if self.format in ("ONNX", "TensorRT engine"):
            layout = manifest.host or manifest.layout
            facts.append(("form", f"{manifest.precision}, {layout}, batch {manifest.batch}"))
        if engine := manifest.engine:
            state = "run" if engine.ran else "built, not run"
            facts.append(
                ("engine", f"{engine.builder} {engine.version}, {engine.targets}; {state}")
            )
        if self.parameters is not None:
            fused = f" ({self.fused_parameters:,} fused)" if self.fused_parameters else ""
            facts.append(("parameters", f"{self.parameters:,}{fused}"))
        if self.gflops is not None:
            facts.append(("GFLOPs", f"{self.gflops:.2f}"))
        if counts := Counter(layer.operator for layer in self.layers).most_common():
            facts.append(("layers", ", ".join(f"{count} {kind}" for kind, count in counts)))
        return facts + [("note", note) for note in self.notes]


def inspect_model(
    source: PathLike, options: ModelOptions = NO_OPTIONS, layers: bool = False
) -> ModelReport:
    """`layers` lists every layer in the report's text."""
    kind = artefact_kind(source)
    if kind == "engine":
        report = ModelReport(str(source), "TensorRT engine", read_manifest(source, options))
    elif kind == "onnx":
        report = _onnx_report(str(source), open_onnx(Path(source), options))
    else:
        report = _graph_report(source, options)
    return replace(report, list_layers=layers)


def _graph_report(source: PathLike, options: ModelOptions) -> ModelReport:
    with explain_missing_extras():
        from yoloship.model import load
    model = load.load_model(source, options)
    fused, shapes = fuse(model), infer_shapes(model.graph, model.manifest.canvas)
    layers = []
    for node in model.graph.nodes:
        tensors = tensor_shapes(node.op, shapes[node.inputs[0]].channels)
        count = sum(math.prod(s) for key, s in tensors.items() if not key.startswith("running_"))
        operator = getattr(node.op, "kind", type(node.op).__name__)
        layers.append(Layer(node.name, operator, node.inputs, tuple(shapes[node.name]), count))
    notes = _darknet_notes(model.darknet.cfg) if model.darknet else []
    if model.graph.aux_outputs:
        notes.append("Its auxiliary heads serve training only, and are dropped on export.")
    if not load.has_weights(source):
        notes.append("It describes a network and holds no trained weights.")
    return ModelReport(
        str(source),
        load.source_kind(source),
        model.manifest,
        count_parameters(model),
        count_parameters(fused),
        2e-9 * sum(multiply_adds(fused).values()),
        layers,
        notes,
    )


def _darknet_notes(cfg: str) -> list[str]:
    sections = parse_sections(cfg, "its cfg")
    kinds = {s.entries["nms_kind"].value for s in sections if "nms_kind" in s.entries} - {"default"}
    notes = [
        f"The cfg asks for nms_kind={kind}. That and beta_nms are not part of the network: "
        "NMS here uses plain IoU."
        for kind in sorted(kinds)
    ]
    if any(section.kind == "dropout" for section in sections):
        notes.append("Its [dropout] sections do nothing here, in training too.")
    return notes


def _onnx_report(source: str, model: OnnxModel) -> ModelReport:
    from onnx.shape_inference import InferenceError

    from yoloship.artefact.onnx_graph import QDQ, OnnxView

    view, graph, manifest = OnnxView(model.proto), model.proto.graph, model.manifest
    try:
        shapes = {name: view.shape(name) for name in view.producer}
    except (InferenceError, ValueError) as error:
        raise ModelError(f"{source}: damaged: {str(error)[:200]}") from error
    sizes = {name: math.prod(tensor.dims) for name, tensor in view.constants.items()}
    layers, cells_known, multiply_add_count = [], True, 0
    for node in graph.node:
        if node.op_type == "Constant":
            continue
        name = node.output[0] if node.output else node.name
        # Weights may reach a convolution through a cast or a quantisation pair.
        if node.op_type in ("Cast", "Identity", *QDQ) and (node.input and node.input[0] in sizes):
            sizes[name] = sizes[node.input[0]]
            continue
        shape = shapes.get(name, ())
        shape, parameters = shape if all(shape) else (), 0
        if node.op_type == "Conv":
            kernel, bias, *_ = [*(sizes.get(tensor, 0) for tensor in node.input[1:]), 0, 0]
            parameters = kernel + bias
            cells_known &= bool(shape and kernel)
            multiply_add_count += kernel * math.prod(shape[1:])
        inputs = tuple(tensor for tensor in node.input if tensor and tensor not in sizes)
        layers.append(Layer(name, node.op_type, inputs, shape, parameters))
    notes = [] if manifest.levels else ["Another tool's export: its graph decodes its boxes."]
    licences = (entry.value for entry in model.proto.metadata_props if entry.key == "license")
    notes += [f"Its licence: {licence:.200}" for licence in licences]
    total = sum(layer.parameters for layer in layers)
    gflops = 2e-9 * multiply_add_count if cells_known else None
    return ModelReport(source, "ONNX", manifest, total, None, gflops, layers, notes)
