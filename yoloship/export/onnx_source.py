"""An ONNX file as the source of an export. Its reference is the file as it came. No torch."""

import copy
from pathlib import Path

import msgspec
import onnx

from yoloship.artefact.options import ModelOptions
from yoloship.artefact.reader import open_onnx
from yoloship.export.onnx.half import simulate_half
from yoloship.export.quantise.qdq import dequantised
from yoloship.export.source import Trace
from yoloship.extras import require
from yoloship.files import sha256_of
from yoloship.runtime.backends.onnx_runtime import CpuNetwork
from yoloship.runtime.decode import Floats
from yoloship.runtime.runner import HostNetwork


class OnnxSource:
    def __init__(self, path: Path, options: ModelOptions) -> None:
        self.name = str(path)
        self.description = f"{path} on ONNX Runtime"
        self._path = path
        self._proto, manifest = open_onnx(path, options)
        origin = manifest.source_sha256 or sha256_of(path)
        self.host = manifest.host  # a default for the export; the source is the network inside
        manifest = msgspec.structs.replace(manifest, host=None)
        self.manifest = msgspec.structs.replace(manifest, source_sha256=origin)
        self._untidy = not manifest.source_sha256
        self.fixed_batch = not manifest.levels and not manifest.batch.dynamic
        self.reference: HostNetwork = CpuNetwork(self._proto, manifest, path)
        self.fused: HostNetwork | None = None

    def onnx(self) -> onnx.ModelProto:
        if self._untidy:
            self._proto, self._untidy = require("onnxsim").simplify(self._proto)[0], False
        return copy.deepcopy(self._proto)

    def rounded(self) -> HostNetwork:
        proto = dequantised(self.onnx())
        simulate_half(proto)
        return CpuNetwork(proto, self.manifest, self._path, literal=True)

    def trace(self, network: HostNetwork, batch: Floats) -> Trace:
        return iter(())

    def constants(self) -> dict[str, Floats]:
        tensors = self._proto.graph.initializer
        floats = (onnx.TensorProto.FLOAT, onnx.TensorProto.FLOAT16)
        return {t.name: onnx.numpy_helper.to_array(t) for t in tensors if t.data_type in floats}
