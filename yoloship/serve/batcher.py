"""One model's queue: threads decode images, and each stream runs what is ready as a batch.

There is no timer. An idle worker starts at once; batches form from what arrives while all are busy.
"""

import logging
import re
import threading
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

from yoloship.artefact.manifest import BatchRange
from yoloship.errors import ImageError, YoloshipError
from yoloship.runtime.detections import Detections, Settings
from yoloship.runtime.detector import Detector
from yoloship.runtime.images import Pixels, image_size, load_image
from yoloship.serve.limits import PixelBudget, RefusalError
from yoloship.serve.metrics import Metrics
from yoloship.threads import helper_threads

log = logging.getLogger(__name__)

READY_BATCHES = 2  # decoded ahead of each worker; the other images wait in their smaller files
# TIFF and GIF can allocate for tiles and frames that the size in their header does not show.
_ACCEPTED_FILE = re.compile(rb"\xff\xd8\xff|\x89PNG|BM|RIFF....WEBP", re.DOTALL)

# Failures travel as values with no traceback, which would keep the image's memory alive.
Outcome = Detections | RefusalError | None  # None: nobody was waiting for it any more


@dataclass(eq=False)
class _Job:
    image: Any  # encoded bytes, then pixels, then None
    settings: Settings
    abandoned: threading.Event
    outcome: Future[Outcome] = field(default_factory=Future)
    pixels: int = 0  # taken from the budget


def batch_size(ready: int, batch: BatchRange) -> int:
    """How many of the ready images to run. A GPU keeps buffers and a graph for only a few sizes."""
    if ready <= batch.min or ready >= batch.max:
        return min(ready, batch.max)
    return max(batch.min, 1 << ready.bit_length() - 1)


class Batcher:
    def __init__(
        self, name: str, detector: Detector, budget: PixelBudget, metrics: Metrics
    ) -> None:
        self.name, self.detector, self._budget = name, detector, budget
        self._sizes = metrics.batch_size.labels(name)
        self._seconds = metrics.batch_seconds.labels(name)
        self._ready: list[_Job] = []
        self._changed = threading.Condition()
        self._closing = False
        self._decoders = ThreadPoolExecutor(helper_threads(detector.threads), "decode")
        self._workers = [
            threading.Thread(target=self._work, name="detect", daemon=True)
            for _ in range(detector.streams)
        ]
        for worker in self._workers:
            worker.start()

    def submit(
        self, image: bytes | Pixels, settings: Settings, abandoned: threading.Event
    ) -> Future[Outcome]:
        """Queue an image. Setting `abandoned` skips what is left of its work; a failure sets it."""
        job = _Job(image, settings, abandoned)
        job.outcome.set_running_or_notify_cancel()  # so that only `_finish` ends it
        self._decoders.submit(self._prepare, job)
        return job.outcome

    def close(self) -> None:
        """Finish what was submitted, and stop the threads."""
        self._decoders.shutdown()
        with self._changed:
            self._closing = True
            self._changed.notify_all()
        for worker in self._workers:
            worker.join()

    def _prepare(self, job: _Job) -> None:
        if job.abandoned.is_set():
            return self._finish(job, None)
        if refusal := self._decode(job):
            return self._finish(job, refusal)
        room = READY_BATCHES * self.detector.manifest.batch.max * self.detector.streams
        with self._changed:
            self._changed.wait_for(lambda: len(self._ready) < room)
            self._ready.append(job)
            self._changed.notify_all()

    def _decode(self, job: _Job) -> RefusalError | None:
        encoded = isinstance(job.image, bytes)
        if encoded and not _ACCEPTED_FILE.match(job.image):
            return RefusalError(415, "Not a JPEG, PNG, WebP or BMP image. Send the file's bytes.")
        try:
            size = image_size(job.image) if encoded else job.image.shape[1::-1]
            job.pixels = self._budget.take(*size)
            job.image = load_image(job.image, self.detector.depth)
        except RefusalError as error:
            return RefusalError(error.status, str(error))
        except ImageError as error:
            return RefusalError(413 if "over the limit" in str(error) else 400, str(error))
        except Exception as error:
            return self._failure(error)
        return None

    def _work(self) -> None:
        while jobs := self._next_batch():
            wanted = []
            for job in jobs:
                if job.abandoned.is_set():
                    self._finish(job, None)
                else:
                    wanted.append(job)
            if wanted:
                for job, outcome in zip(wanted, self._detect(wanted), strict=True):
                    self._finish(job, outcome)

    def _next_batch(self) -> list[_Job]:
        """The oldest image and others with its settings; nothing once closed and drained."""
        with self._changed:
            self._changed.wait_for(lambda: self._ready or self._closing)
            alike = [job for job in self._ready if job.settings == self._ready[0].settings]
            jobs = alike[: batch_size(len(alike), self.detector.manifest.batch)]
            self._ready = [job for job in self._ready if job not in jobs]
            self._changed.notify_all()
        return jobs

    def _detect(self, jobs: list[_Job]) -> list[Outcome]:
        self._sizes.observe(len(jobs))
        try:
            with self._seconds.time():
                return [*self.detector.detect([job.image for job in jobs], jobs[0].settings)]
        except Exception as error:
            if len(jobs) == 1:
                return [self._failure(error)]
        # One image, such as one that overflows FP16, must not fail the others.
        return [outcome for job in jobs for outcome in self._detect([job])]

    def _failure(self, error: Exception) -> RefusalError:
        log.error("%s: %s", self.name, error, exc_info=not isinstance(error, YoloshipError))
        return RefusalError(500, "Detection failed. The server's log has the cause.")

    def _finish(self, job: _Job, outcome: Outcome) -> None:
        job.image = None
        self._budget.give_back(job.pixels)
        if isinstance(outcome, RefusalError):
            job.abandoned.set()
        job.outcome.set_result(outcome)
