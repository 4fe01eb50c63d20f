"""The public way to run any model."""

import logging
from collections.abc import Sequence
from contextlib import ExitStack
from itertools import chain
from types import TracebackType
from typing import Any, overload

import cv2
from PIL.Image import Image

from yoloship.artefact.manifest import Precision, Size
from yoloship.artefact.options import ModelOptions
from yoloship.errors import YoloshipError
from yoloship.files import PathLike
from yoloship.runtime.backends import open_runner
from yoloship.runtime.depth import DepthOption, parse_depth
from yoloship.runtime.detections import Detections, Settings
from yoloship.runtime.images import CpuImage, GpuImage, is_on_gpu, load_image
from yoloship.runtime.probe import check_probe
from yoloship.runtime.runner import Runner, RunOptions
from yoloship.threads import Turns, on_streams

log = logging.getLogger(__name__)


class Detector:
    """Finds objects with a checkpoint, a weight file, an ONNX file or an engine.

    It is safe to call from any thread. `device` is auto, cpu, cuda or cuda:N: one that is named is
    used, or this fails. So is a `backend`; `auto` takes the fastest. `precision` is fp16 for
    weights on a GPU, or bf16 for an FP32 model on a CPU that has it. `threads` limits the CPU
    threads, OpenCV's too. `depth` scales 16-bit images: bits (12), "BLACK:WHITE" or "stretch".
    The other arguments say what a model's file does not; see `ModelOptions`.
    """

    def __init__(
        self,
        model: PathLike,
        *,
        device: str = "auto",
        backend: str = "auto",
        precision: Precision | None = None,
        threads: int | None = None,
        depth: DepthOption = None,
        size: Size | None = None,
        cfg: PathLike | None = None,
        names: PathLike | None = None,
        anchors: PathLike | None = None,
        manifest: PathLike | None = None,
    ) -> None:
        self.depth = parse_depth(depth)
        options = ModelOptions(size, cfg, names, anchors, manifest)
        runner = open_runner(model, RunOptions(backend, device, precision, threads), options)
        if threads and threads < cv2.getNumThreads():
            cv2.setNumThreads(int(threads))
        try:
            check_probe(runner, model)
        except BaseException:
            runner.close()
            raise
        self._runner: Runner | None = runner
        self.streams, self.threads = runner.streams, threads
        self._turns = Turns(runner.streams)
        self.manifest, self.names = runner.manifest, runner.manifest.names
        self.backend, self.device = runner.backend, runner.device
        self.device_name = runner.device_name
        log.info("%s: %s", model, str(self))  # a stored log record must not keep the model alive

    def __str__(self) -> str:
        manifest = self.manifest
        return f"{self.backend} on {self.device_name}, {manifest.precision}, size {manifest.canvas}"

    @overload
    def __call__(self, images: list[Any], **thresholds: Any) -> list[Detections]: ...
    @overload
    def __call__(self, images: CpuImage | GpuImage, **thresholds: Any) -> Detections: ...
    def __call__(self, images: Any, **thresholds: Any) -> Detections | list[Detections]:
        """Detect in a path, bytes, a PIL image, or a BGR array on the host or the GPU.

        A list gives a list. The thresholds (`conf`, `iou`, ...) are the fields of `Settings`.
        """
        settings = Settings(**thresholds)
        if isinstance(images, list | tuple):
            return self.detect(images, settings)
        return self.detect([images], settings)[0]

    def detect(self, images: Sequence[CpuImage | GpuImage], settings: Settings) -> list[Detections]:
        """Any number of images, in batches as large as the model takes."""
        # A short list would leave streams idle at its end, and PIL images are not safe to share.
        alone = len(images) < 4 * self.streams or any(isinstance(each, Image) for each in images)
        streams = 1 if alone else self.streams
        step = self.manifest.batch.max if streams == 1 else self.manifest.batch.min

        def detect_from(start: int) -> list[Detections]:
            with self._turns.locks[self._turns.pick()]:
                return self._open().detect(self._at_depth(images[start : start + step]), settings)

        return list(
            chain.from_iterable(on_streams(detect_from, range(0, len(images), step), streams))
        )

    def time_stages(self, images: Sequence[Any], settings: Settings) -> dict[str, float]:
        """Seconds that each stage takes on one batch, waiting for the device after each."""
        with self._turns.locks[self._turns.pick()]:
            return self._open().time_stages(self._at_depth(images), settings)

    def close(self) -> None:
        """Free the model and its GPU memory."""
        with ExitStack() as turns:
            for lock in self._turns.locks:
                turns.enter_context(lock)
            runner, self._runner = self._runner, None
            if runner is not None:
                runner.close()

    def __enter__(self) -> "Detector":
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None
    ) -> None:
        self.close()

    def _at_depth(self, images: Sequence[Any]) -> Sequence[Any]:
        """Runners decode files themselves, but only by the default rule."""
        if self.depth is None:
            return images
        return [each if is_on_gpu(each) else load_image(each, self.depth) for each in images]

    def _open(self) -> Runner:
        if self._runner is None:
            raise YoloshipError("This Detector is closed.")
        return self._runner
