"""Find an artefact's kind and its manifest, without torch."""

from pathlib import Path
from typing import TYPE_CHECKING, Literal, NamedTuple

import msgspec

from yoloship.artefact.manifest import Canvas, Manifest
from yoloship.artefact.options import NO_OPTIONS, ModelOptions, renamed
from yoloship.errors import ModelError
from yoloship.files import PathLike, read_text, sha256_of

if TYPE_CHECKING:
    import onnx

ArtefactKind = Literal["onnx", "engine", "graph"]
ENGINE_SUFFIXES = (".engine", ".plan", ".trt")
MAX_MANIFEST_BYTES = 16 << 20


class OnnxModel(NamedTuple):
    """An ONNX network in memory."""

    proto: "onnx.ModelProto"
    manifest: Manifest
    origin: object = "The model"  # its file, for messages


class Engine(NamedTuple):
    plan: bytes
    manifest: Manifest
    origin: Path
    built_from: Path  # its ONNX file, which may be absent


def artefact_kind(path: PathLike) -> ArtefactKind:
    """`graph` is anything that `yoloship.model` opens."""
    suffix = Path(path).suffix.lower()
    return "onnx" if suffix == ".onnx" else "engine" if suffix in ENGINE_SUFFIXES else "graph"


def manifest_beside(plan: Path) -> Path:
    return plan.with_name(plan.name + ".json")


def onnx_beside(plan: Path) -> Path:
    """The ONNX file that a plan was built from."""
    return plan.with_name(plan.name + ".onnx")


def read_manifest(path: PathLike, options: ModelOptions = NO_OPTIONS) -> Manifest:
    """The manifest of an ONNX file or an engine."""
    if artefact_kind(path) == "onnx":
        return open_onnx(Path(path), options).manifest
    plan = Path(path)
    if not plan.is_file():
        raise ModelError(f"{plan}: no such file.")
    if options.manifest is not None:
        return open_onnx(Path(options.manifest), options).manifest
    if not (beside := manifest_beside(plan)).is_file():
        raise ModelError(
            f"{plan}: its manifest {beside.name} is not beside it. "
            "For a plan that trtexec built, give its ONNX file with --manifest."
        )
    manifest = Manifest.from_json(read_text(beside, ModelError, MAX_MANIFEST_BYTES), beside)
    if manifest.engine is None or manifest.engine.plan_sha256 != sha256_of(plan):
        raise ModelError(
            f"{plan}: damaged, or not the plan that {beside.name} describes. Export it again."
        )
    return _with_options(manifest, options, plan, resizable=False)


def open_onnx(
    path: Path, options: ModelOptions = NO_OPTIONS, content: bytes | None = None
) -> OnnxModel:
    """Read one of our ONNX files, or adopt another tool's. `content` is a file yet to be written.

    A file in a host layout comes back as the `decoded` network inside it.
    """
    from yoloship.artefact import onnx_file

    proto = onnx_file.read_onnx(path, content)
    if (stored := onnx_file.stored_manifest(proto, path)) is None:
        from yoloship.artefact.foreign_onnx import adopt

        return OnnxModel(proto, adopt(proto, path, options), path)
    # Raw maps come from convolutions alone, which take any size; decoding has a fixed grid.
    manifest = _with_options(stored, options, path, resizable=stored.layout == "heads")
    if stored.host:
        onnx_file.remove_host(proto, path)
    if stored.host or manifest != stored:
        onnx_file.describe(proto, manifest)
    return OnnxModel(proto, manifest, path)


def open_engine(plan: Path, options: ModelOptions = NO_OPTIONS) -> Engine:
    manifest = read_manifest(plan, options)
    return Engine(plan.read_bytes(), manifest, plan, Path(options.manifest or onnx_beside(plan)))


def _with_options(
    manifest: Manifest, options: ModelOptions, path: Path, *, resizable: bool
) -> Manifest:
    for option in ("cfg", "anchors"):
        if getattr(options, option) is not None:
            raise ModelError(f"{path}: it describes itself, so --{option} does not apply.")
    if options.size is not None and (canvas := Canvas.parse(options.size)) != manifest.canvas:
        if not resizable:
            raise ModelError(
                f"{path}: built for size {manifest.canvas} only. "
                f"Export its source again with --size {canvas}."
            )
        manifest = msgspec.structs.replace(manifest, canvas=canvas)
    return renamed(manifest, options.names)
