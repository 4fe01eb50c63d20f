"""`yoloship parity`: prove that artefacts give their source's results."""

import logging
import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from yoloship.artefact.manifest import Canvas, Manifest, Size
from yoloship.artefact.onnx_file import describe
from yoloship.artefact.options import ModelOptions
from yoloship.artefact.reader import (
    artefact_kind,
    open_engine,
    open_onnx,
    read_manifest,
)
from yoloship.errors import ModelError, YoloshipError
from yoloship.export.source import open_source
from yoloship.export.verify.report import ParityReport, Stage
from yoloship.export.verify.stages import Reference, check_engine, check_fused, check_onnx
from yoloship.extras import explain_missing_extras
from yoloship.files import PathLike, sha256_of

log = logging.getLogger(__name__)


@explain_missing_extras()
def parity(
    model: PathLike,
    artefacts: Sequence[PathLike] | PathLike = (),
    *,
    data: PathLike | None = None,
    images: PathLike | None = None,
    size: Size | None = None,
    cfg: PathLike | None = None,
    names: PathLike | None = None,
    anchors: PathLike | None = None,
    manifest: PathLike | None = None,
) -> ParityReport:
    """Compare the fused model and each ONNX file or engine with `model` as it came.

    Each artefact is checked at `size`, by default its own. With none given, a temporary ONNX file
    is checked.
    """
    options = ModelOptions(size, cfg, names, anchors)
    pictures = sample_images(data, images)
    given = [artefacts] if isinstance(artefacts, str | os.PathLike) else artefacts
    paths = [Path(path) for path in given]
    if not paths:
        if artefact_kind(model) == "onnx":
            log.warning(
                "%s is compared with its own copy only. To check an export, name its source "
                "first: yoloship parity SOURCE %s",
                *(model, model),
            )
        source = open_source(model, options)
        reference = Reference.of(source, pictures)
        describe(proto := source.onnx(), source.manifest)
        stage = check_onnx(reference, Path("temporary.onnx"), content=proto.SerializeToString())
        return ParityReport(source.description, (*check_fused(reference), stage))

    references: dict[Canvas, Reference] = {}
    stages: list[Stage] = []
    for path in paths:
        if artefact_kind(path) == "graph":
            raise ModelError(f"{path}: parity checks .onnx and .engine files against MODEL.")
        described = read_manifest(path, ModelOptions(size=size, manifest=manifest))
        if described.canvas not in references:
            source = open_source(model, replace(options, size=described.canvas))
            references[described.canvas] = Reference.of(source, pictures)
            stages += check_fused(references[described.canvas])
        stages += _artefact_stages(references[described.canvas], path, described, manifest)
    return ParityReport(source.description, tuple(stages))


def sample_images(data: PathLike | None, images: PathLike | None) -> list[Path]:
    if data is None:
        if images is not None:
            raise YoloshipError("--images goes with --data, which also takes a folder of images.")
        return []
    from yoloship.data.load import image_paths

    return image_paths(data, images)


def _artefact_stages(
    reference: Reference, path: Path, manifest: Manifest, given_onnx: PathLike | None
) -> list[Stage]:
    if artefact_kind(path) == "onnx":
        return [check_onnx(reference, path, manifest.canvas)]
    origin = (plan := open_engine(path, ModelOptions(manifest=given_onnx))).built_from
    if not manifest.engine or (
        origin.is_file() and sha256_of(origin) == manifest.engine.onnx_sha256
    ):
        return [check_onnx(reference, origin), check_engine(reference, plan, open_onnx(origin))]
    absent = "is absent or not the file that it was built from."
    if manifest.quantisation:
        raise ModelError(f"{path}: {origin}, which holds its calibration, {absent}")
    engine = check_engine(reference, plan, None)
    if engine.status == "built, not run":
        raise ModelError(
            f"{path}: nothing here can run it, and {origin}, which would be checked instead, "
            f"{absent}"
        )
    return [engine]
