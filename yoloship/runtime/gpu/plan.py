"""The network, decode and NMS for one batch size, as one CUDA graph where the network allows."""

from collections.abc import Callable, Sequence
from functools import partial

from yoloship.runtime.detections import Settings
from yoloship.runtime.gpu.exclusive import exclusive
from yoloship.runtime.gpu.interface import Cuda, DeviceNetwork, Slot
from yoloship.runtime.gpu.memory import Block, Spec
from yoloship.runtime.gpu.postprocess import Capacity, Postprocess


class Plan:
    @exclusive()
    def __init__(
        self, cuda: Cuda, network: DeviceNetwork, capacity: Capacity, *, graphs: bool
    ) -> None:
        self._cuda = cuda
        self._blocks: list[Block] = []
        self._graph: object | None = None
        self._step_graphs: dict[str, object] = {}
        self._slot: Slot | None = None
        manifest, batch = network.manifest, capacity.batch
        try:
            (self.input,) = self._allocate(
                [((batch, *manifest.input_shape), network.input_dtype)]
            ).device
            specs = [((batch, *shape), network.output_dtype) for shape in manifest.output_shapes]
            self.outputs = self._allocate(specs).device
            self.postprocess = Postprocess(cuda, manifest, self.outputs, capacity, self._allocate)
            cuda.zero(self.input)  # a partial batch leaves rows unwritten
            self._slot = network.bind(self.input, self.outputs, cuda.stream)
            self.postprocess.configure(Settings(conf=1))
            self._warm_up()
            if graphs and self._slot.capturable:
                self._graph = cuda.capture(self._enqueue_all)
        except BaseException:
            self.close()
            raise

    def enqueue(self) -> None:
        if self._graph is None:
            self._enqueue_all()
        else:
            self._cuda.replay(self._graph)

    def enqueue_network(self) -> None:
        assert self._slot is not None
        self._slot.enqueue(self._cuda.stream)

    def steps(self) -> dict[str, Callable[[], None]]:
        """The parts of `enqueue`, for timing. Each is a graph of its own if the whole is one."""
        if self._graph is None:
            return self._parts()
        if not self._step_graphs:
            with exclusive():
                self._warm_up()  # PyTorch keeps cuDNN's tuning for each thread
                self._step_graphs = {
                    name: self._cuda.capture(part) for name, part in self._parts().items()
                }
        return {
            name: partial(self._cuda.replay, graph) for name, graph in self._step_graphs.items()
        }

    @exclusive()
    def close(self) -> None:
        self._cuda.synchronize()
        for graph in (self._graph, *self._step_graphs.values()):
            if graph is not None:
                self._cuda.destroy_graph(graph)
        self._slot, self._graph, self._step_graphs = None, None, {}
        while self._blocks:
            self._blocks.pop().free()

    def _parts(self) -> dict[str, Callable[[], None]]:
        after = self.postprocess
        return {
            "network": self.enqueue_network,
            "decode": after.enqueue_decode,
            "nms": after.enqueue_nms,
        }

    def _enqueue_all(self) -> None:
        for part in self._parts().values():
            part()

    def _warm_up(self) -> None:
        """Compiling, tuning and allocating happen in a first run; a capture forbids them."""
        self._enqueue_all()
        self._cuda.synchronize()

    def _allocate(self, specs: Sequence[Spec], *, mirrored: bool = False) -> Block:
        self._blocks.append(Block(self._cuda, specs, mirrored=mirrored))
        return self._blocks[-1]
