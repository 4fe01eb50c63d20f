"""Images to boxes on a GPU: pixels go up once, and only boxes come down."""

import weakref
from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from yoloship.runtime.decode import Floats
from yoloship.runtime.detections import Detections, Settings
from yoloship.runtime.devices import Gpu
from yoloship.runtime.gpu.exclusive import exclusive
from yoloship.runtime.gpu.interface import Cuda, DeviceNetwork
from yoloship.runtime.gpu.memory import Block
from yoloship.runtime.gpu.plan import Plan
from yoloship.runtime.gpu.postprocess import Capacity
from yoloship.runtime.gpu.preprocess import Preprocess
from yoloship.runtime.letterbox import Canvases, as_floats
from yoloship.runtime.runner import time_each

MAX_PLANS = 8  # each holds its buffers and its graph; the least recently used goes first


def open_on_gpu(gpu: Gpu, load: Callable[[Cuda], DeviceNetwork]) -> "GpuRunner":
    from yoloship.runtime.gpu.driver import DriverCuda

    return GpuRunner(DriverCuda(gpu), load)


class GpuRunner:
    """`Detector` holds the lock that this needs. Every call ends with the stream idle."""

    streams = 1

    def __init__(
        self, cuda: Cuda, load: Callable[[Cuda], DeviceNetwork], *, graphs: bool = True
    ) -> None:
        with exclusive(), cuda.current():
            try:
                self._network = load(cuda)
            except BaseException:
                cuda.close()
                raise
        self._cuda, self._graphs = cuda, graphs
        self.manifest, self.backend = self._network.manifest, self._network.backend
        self.device, self.device_name = f"cuda:{cuda.ordinal}", cuda.name
        self._preprocess = Preprocess(cuda, self.manifest)
        self._plans: OrderedDict[Capacity, Plan] = OrderedDict()
        # Also runs when a runner is dropped unclosed. At exit, the driver frees everything.
        self._release = weakref.finalize(
            self, _release, cuda, self._plans, self._preprocess, [self._network]
        )
        self._release.atexit = False

    def detect(self, images: Sequence[Any], settings: Settings) -> list[Detections]:
        with self._session(len(images), settings) as plan:
            placements = self._preprocess.enqueue(images, plan.input)
            plan.enqueue()
        return [
            plan.postprocess.read(index).in_source(at, self.manifest.names)
            for index, at in enumerate(placements)
        ]

    def run_network(self, canvases: Canvases) -> list[Floats]:
        cuda, batch = self._cuda, as_floats(canvases)
        with self._session(len(batch), Settings()) as plan:
            arrays = [plan.input, *plan.outputs]
            mirror = Block(cuda, [(array.shape, array.dtype) for array in arrays], mirrored=True)
            try:
                images, *outputs = mirror.host
                images[: len(batch)], images[len(batch) :] = batch, 0
                cuda.upload(plan.input, images)
                plan.enqueue()
                for pinned, output in zip(outputs, plan.outputs, strict=True):
                    cuda.download(pinned, output)
                cuda.synchronize()
                return [output[: len(batch)].astype(np.float32) for output in outputs]
            finally:
                mirror.free()

    def time_stages(self, images: Sequence[Any], settings: Settings) -> dict[str, float]:
        def stages() -> Iterator[str]:
            for name, enqueue in steps.items():
                enqueue()
                self._cuda.synchronize()
                yield name

        with self._session(len(images), settings) as plan:
            steps = {
                "letterbox": lambda: self._preprocess.enqueue(images, plan.input),
                **plan.steps(),
            }
            return time_each(stages())

    def close(self) -> None:
        self.__dict__.pop("_network", None)
        self._release()

    @contextmanager
    def _session(self, count: int, settings: Settings) -> Iterator[Plan]:
        self.manifest.batch.check(count)
        batch = max(count, self.manifest.batch.min)
        with self._cuda.current():
            plan = self._plan(Capacity.of(batch, settings))
            plan.postprocess.configure(settings)
            try:
                yield plan
            finally:  # after an error too: queued copies still read the staging memory
                self._cuda.synchronize()
                self._preprocess.release()

    def _plan(self, capacity: Capacity) -> Plan:
        if capacity not in self._plans:
            if len(self._plans) == MAX_PLANS:
                self._plans.popitem(last=False)[1].close()
            self._plans[capacity] = Plan(self._cuda, self._network, capacity, graphs=self._graphs)
        self._plans.move_to_end(capacity)
        return self._plans[capacity]


def _release(
    cuda: Cuda, plans: dict[Capacity, Plan], preprocess: Preprocess, network: list[DeviceNetwork]
) -> None:
    with exclusive(), cuda.current():
        while plans:
            plans.popitem()[1].close()
        preprocess.close()
        network.clear()  # it may use the stream, so it goes first
        cuda.close()
