"""Buffers and launches that take a batch of network outputs to boxes in pinned memory."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from yoloship.artefact.manifest import Manifest
from yoloship.errors import ModelError
from yoloship.runtime.decode import non_finite_error, objectness_floor
from yoloship.runtime.detections import MAX_DETECTIONS, Settings
from yoloship.runtime.gpu import records as at
from yoloship.runtime.gpu.decode_kernel import decode_kernel
from yoloship.runtime.gpu.interface import Counters, Cuda, DeviceArray
from yoloship.runtime.gpu.memory import Block
from yoloship.runtime.gpu.nms_kernel import MAX_THREADS, nms_kernel
from yoloship.runtime.nms import Kept

DECODE_THREADS = 128


class Capacity(NamedTuple):
    """What fixes the sizes of buffers, and hence a captured graph. Thresholds do not."""

    batch: int
    multi_label: bool
    kept_rows: int

    @classmethod
    def of(cls, batch: int, settings: Settings) -> "Capacity":
        """Rounded up, so that callers with different caps share a plan."""
        rows = 1 << (max(settings.max_detections, MAX_DETECTIONS) - 1).bit_length()
        return cls(batch, settings.multi_label, rows)


class Postprocess:
    def __init__(
        self,
        cuda: Cuda,
        manifest: Manifest,
        outputs: Sequence[DeviceArray],  # in one allocation, so that one launch reads them all
        capacity: Capacity,
        allocate: Callable[..., Block],
    ) -> None:
        self._cuda, self._manifest = cuda, manifest
        self._outputs, self._capacity = outputs, capacity
        batch, cells, classes = capacity.batch, manifest.cells, len(manifest.names)
        if cells * classes > at.LAST_INDEX:
            raise ModelError(f"{cells:,} boxes of {classes:,} classes are too many for the GPU.")
        integers, floats = _slabs(manifest, outputs)
        self._configured: Settings | None = None
        self._longest_slab = int(integers[:, at.CELLS].max())
        kept = batch, capacity.kept_rows
        status = (batch, at.STATUS_WORDS), np.int32
        specs = [
            ((at.CLASS_FLOORS + classes,), np.float32),
            (integers.shape, np.int64),
            (floats.shape, np.float32),
        ]
        self._settings = allocate(specs, mirrored=True)
        self._settings.host[1][:], self._settings.host[2][:] = integers, floats
        specs = [status, (kept, np.int64), ((*kept, 4), np.float32), (kept, np.int32)]
        self._results = allocate(specs, mirrored=True)
        # Room for every candidate: the best are chosen afterwards, never the first to arrive.
        keys = batch, cells * (classes if capacity.multi_label else 1)
        self._scratch = allocate([((batch, cells, 4), np.float32), (keys, np.int64)])

    def configure(self, settings: Settings) -> None:
        """Set the thresholds of the next run. The stream must be idle."""
        if settings == self._configured:
            return
        words, floors = self._settings.host[0], settings.floors(self._manifest)
        words[at.FLOOR] = objectness_floor(float(floors.min()), self._manifest)
        words[at.IOU], words[at.CLASS_FLOORS :] = settings.applied_to(self._manifest).iou, floors
        caps = words.view(np.int32)
        caps[at.MAX_CANDIDATES], caps[at.AGNOSTIC] = settings.max_candidates, settings.agnostic
        caps[at.MAX_DETECTIONS] = settings.max_detections
        self._configured = settings

    def enqueue_decode(self) -> None:
        cuda, manifest = self._cuda, self._manifest
        (thresholds, integers, floats), (boxes, keys) = self._settings.device, self._scratch.device
        status = self._results.device[0]
        self._settings.upload()
        cuda.zero(self._results.whole)
        threads = min(DECODE_THREADS, cuda.max_threads)
        blocks = min(math.ceil(self._longest_slab / threads), cuda.max_blocks)
        cuda.launch(
            decode_kernel,
            (blocks, integers.shape[0], self._capacity.batch),
            threads,
            *(self._outputs[0], integers, floats),
            len(manifest.names),
            int(manifest.score_rule == "objectness"),
            int(self._capacity.multi_label),
            thresholds,
            *(boxes, manifest.cells, keys.viewed_as(np.float32), keys.viewed_as(np.int32)),
            *(keys.shape[1], Counters(status)),
        )

    def enqueue_nms(self) -> None:
        thresholds, (boxes, keys) = self._settings.device[0], self._scratch.device
        self._cuda.launch(
            nms_kernel,
            (self._capacity.batch,),
            min(MAX_THREADS, self._cuda.max_threads),
            keys,
            keys.shape[1],
            boxes,
            *(self._manifest.cells, len(self._manifest.names)),
            *(thresholds, thresholds.viewed_as(np.int32)),
            *self._results.device,
            self._capacity.kept_rows,
        )
        self._results.download()

    def read(self, image: int) -> Kept:
        """Copy one image's result out of the buffers. The stream must be idle."""
        status, keys, boxes, classes = (array[image] for array in self._results.host)
        words = status.tolist()
        if words[at.NON_FINITE]:
            raise non_finite_error(self._manifest)
        count, capped = words[at.KEPT], words[at.EXAMINED] < words[at.CANDIDATES]
        scores = keys.view(np.float32)[1 : 2 * count : 2]
        return Kept(boxes[:count].copy(), scores.copy(), classes[:count].copy(), capped)


def _slabs(manifest: Manifest, outputs: Sequence[DeviceArray]) -> tuple[np.ndarray, np.ndarray]:
    """The records that tell the decode kernel where each cell's fields lie."""
    fields = manifest.fields
    if manifest.layout == "decoded":
        record = 0, manifest.cells * fields, fields, 1, 0, manifest.cells, 1, at.DECODED_RULE
        return np.array([record]), np.zeros((1, at.SLAB_FLOATS))
    integers, floats, first_cell = [], [], 0
    for level, output in zip(manifest.levels, outputs, strict=True):
        rows, columns = manifest.grid(level)
        cells, image_stride = rows * columns, math.prod(output.shape[1:])
        rule = at.SQUARED_RULE if level.size_rule == "squared" else at.EXP_RULE
        offset = (output.address - outputs[0].address) // output.dtype.itemsize
        for anchor in level.anchors:
            integers.append((offset, image_stride, 1, cells, first_cell, cells, columns, rule))
            floats.append((level.stride, level.scale_xy, *anchor))
            offset, first_cell = offset + fields * cells, first_cell + cells
    return np.array(integers), np.array(floats)
