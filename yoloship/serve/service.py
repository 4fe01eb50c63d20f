"""What the routes share: the models, their queues, and the way of a request through them."""

import asyncio
import threading
import time
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager

from starlette.requests import Request

from yoloship.runtime.detections import Detections, Settings
from yoloship.runtime.detector import Detector
from yoloship.runtime.images import Pixels
from yoloship.serve.batcher import Batcher
from yoloship.serve.body import CLIENT_LEFT, read_body
from yoloship.serve.limits import Admission, Limits, PixelBudget, RefusalError
from yoloship.serve.metrics import Metrics


class Service:
    def __init__(self, detectors: Mapping[str, Detector], limits: Limits) -> None:
        self._limits, self._admission, budget = limits, Admission(limits), PixelBudget(limits)
        self.metrics = Metrics(self._admission, budget)
        self.models = {
            name: Batcher(name, detector, budget, self.metrics)
            for name, detector in detectors.items()
        }

    def model(self, name: str) -> Batcher:
        if name not in self.models:
            raise RefusalError(404, f"No model '{name}'. This server has {', '.join(self.models)}.")
        return self.models[name]

    @asynccontextmanager
    async def accepted(self, request: Request, model: Batcher) -> AsyncIterator[bytes]:
        """Yield the request's body, holding its place in the queue until the block ends."""
        request.state.model, start = model.name, time.perf_counter()
        with self._admission.place() as charge:
            yield await read_body(request, self._limits.body_bytes, charge)
        self.metrics.request_seconds.labels(model.name).observe(time.perf_counter() - start)

    def close(self) -> None:
        for model in self.models.values():
            model.close()


async def detect_all(
    request: Request, model: Batcher, images: Sequence[bytes | Pixels], settings: Settings
) -> list[Detections]:
    """Every image's boxes, or the first failure. The body must have been read."""
    abandoned = threading.Event()
    pending = [model.submit(image, settings, abandoned) for image in images]
    disconnect = asyncio.ensure_future(request.receive())
    disconnect.add_done_callback(lambda _: abandoned.set())
    try:
        # Abandoned images are awaited too: they count against the limits until they are dropped.
        outcomes = [await asyncio.wrap_future(outcome) for outcome in pending]
    finally:
        disconnect.cancel()
    for index, outcome in enumerate(outcomes):
        if isinstance(outcome, RefusalError):
            which = f"Element {index}: " if len(images) > 1 else ""
            raise RefusalError(outcome.status, f"{which}{outcome}")
    found = [outcome for outcome in outcomes if isinstance(outcome, Detections)]
    if len(found) < len(images):
        raise RefusalError(CLIENT_LEFT, "The client left.")
    return found
