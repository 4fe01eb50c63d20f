"""Write an ONNX file or an engine under a temporary name, prove parity, and only then rename."""

import logging
import tempfile
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

import msgspec
import onnx

from yoloship.artefact.manifest import Manifest
from yoloship.artefact.reader import artefact_kind, manifest_beside, onnx_beside
from yoloship.artefact.records import EngineRecord
from yoloship.errors import ParityError
from yoloship.export.source import SourceModel
from yoloship.export.targets.configs import files_beside
from yoloship.export.targets.side_files import Generator, plan_side_files
from yoloship.export.tensorrt import build_plan, choose_builder, plan_built_earlier, targets_of
from yoloship.export.verify.report import ParityReport, Stage
from yoloship.export.verify.stages import Verifier
from yoloship.files import flush_to_disk, sha256_of, staged

log = logging.getLogger(__name__)


class Exported(NamedTuple):
    path: Path
    manifest: Manifest
    parity: ParityReport | None  # None for weight files, which are read back and compared exactly
    side_files: tuple[Path, ...] = ()  # a host's config and labels


def write_proved(
    proto: onnx.ModelProto,
    manifest: Manifest,
    source: SourceModel,
    pictures: list[Path],
    path: Path,
    side_files: Generator = files_beside,
) -> Exported:
    sides = plan_side_files(side_files, path, manifest)
    write = _write_engine if artefact_kind(path) == "engine" else _write_onnx
    exported = write(proto, manifest, _Proof(source, pictures), path, sides.new)
    for stale in sides.stale:
        stale.unlink()
    return exported._replace(side_files=tuple(sides.new))


def _stage(files: ExitStack, contents: dict[Path, bytes]) -> None:
    """Write files that get their names when `files` closes without an error."""
    for path, content in contents.items():
        (temporary := files.enter_context(staged(path))).write_bytes(content)
        flush_to_disk(temporary)  # a full disk must show before any is renamed


class _Proof:
    """Collects parity stages, and stops the export at the first that fails."""

    def __init__(self, source: SourceModel, pictures: list[Path]) -> None:
        self.verifier = Verifier(source, pictures)
        self.report = ParityReport(source.description, ())
        self._origin = source.name
        for stage in self.verifier.fused_stages():
            self.require(stage)

    def require(self, stage: Stage) -> None:
        self.report = ParityReport(self.report.reference, (*self.report.stages, stage))
        if not self.report.passed:
            raise ParityError(
                f"{self._origin}: the export failed, and nothing was written. {self.report}"
            )


def _write_onnx(
    proto: onnx.ModelProto,
    manifest: Manifest,
    proof: _Proof,
    target: Path,
    sides: dict[Path, bytes],
) -> Exported:
    if not sides:
        with staged(target) as temporary:
            temporary.write_bytes(proto.SerializeToString())
            proof.require(proof.verifier.onnx_stage(temporary, target))
        return Exported(target, manifest, proof.report)
    # Proved elsewhere: a failure must not leave even an empty folder, which stops Triton starting.
    with tempfile.TemporaryDirectory() as folder:
        (temporary := Path(folder, "model.onnx")).write_bytes(content := proto.SerializeToString())
        proof.require(proof.verifier.onnx_stage(temporary, target))
    with ExitStack() as files:
        _stage(files, sides | {target: content})
    return Exported(target, manifest, proof.report)


def _write_engine(
    proto: onnx.ModelProto,
    manifest: Manifest,
    proof: _Proof,
    target: Path,
    sides: dict[Path, bytes],
) -> Exported:
    library = choose_builder()
    with ExitStack() as files:
        described, plan, origin = (
            files.enter_context(staged(path))
            for path in (manifest_beside(target), target, onnx_beside(target))
        )
        origin.write_bytes(proto.SerializeToString())
        proof.require(proof.verifier.onnx_stage(origin, onnx_beside(target)))
        onnx_sha256 = sha256_of(origin)
        earlier = plan_built_earlier(target, onnx_sha256, manifest)
        log.info("Reusing the engine of %s" if earlier else "Building the engine with %s", library)
        plan.write_bytes(earlier or build_plan(origin.read_bytes(), manifest))
        record = EngineRecord(
            plan_sha256=sha256_of(plan),
            onnx_sha256=onnx_sha256,
            builder=library.flavour,
            version=library.version,
            targets=targets_of(library, manifest),
            ran=False,
            probe=proof.verifier.probe(manifest),
        )
        stage = proof.verifier.engine_stage(
            plan, msgspec.structs.replace(manifest, engine=record), target
        )
        proof.require(stage)
        record = msgspec.structs.replace(record, ran=stage.status == "passed")
        manifest = msgspec.structs.replace(manifest, engine=record)
        described.write_bytes(msgspec.json.format(manifest.to_json().encode()))
        _stage(files, sides)
        for path in (origin, plan, described):  # a full disk must show before any is renamed
            flush_to_disk(path)
    return Exported(target, manifest, proof.report)
