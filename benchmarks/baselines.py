"""The alternatives, each as a competent user would write it: a BGR frame in, source boxes out."""

import importlib.util
import logging
import os
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import redirect_stdout
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import cv2
import numpy as np
import torch
from torch import Tensor, nn

from yoloship.artefact.manifest import Manifest
from yoloship.artefact.onnx_session import onnxruntime
from yoloship.export.onnx.half import convert_to_half
from yoloship.export.onnx.writer import to_onnx
from yoloship.export.quantise.samples import choose_samples
from yoloship.export.tensorrt import build_plan, choose_builder
from yoloship.model import ops
from yoloship.model.graph import Model
from yoloship.model.network import Network
from yoloship.runtime.backends.openvino_cpu import openvino
from yoloship.runtime.images import Pixels, load_image

IOU, MAX_DETECTIONS = 0.45, 300
CLASS_OFFSET = 4096
# What the benchmark leaves in a contender's folder: one or the other.
GATE_DATA, CALIBRATION_FRAME = "gate", "frame.png"


class Boxes(NamedTuple):
    xyxy: np.ndarray
    score: np.ndarray
    class_id: np.ndarray


class Contender(Protocol):
    def detect(self, frames: Sequence[Pixels], conf: float) -> Sequence[Any]: ...

    def network_seconds(self, frames: Sequence[Pixels], conf: float) -> float:
        """The network's own time on one call."""


def fit(frame: Pixels, manifest: Manifest) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """OpenCV's letterbox; also the offset and the scale that map xyxy boxes back."""
    height, width = frame.shape[:2]
    new_width, new_height = canvas = manifest.canvas.width, manifest.canvas.height
    if manifest.resize == "letterbox":
        ratio = min(canvas[0] / width, canvas[1] / height)
        new_width, new_height = round(width * ratio), round(height * ratio)
    left, top = (canvas[0] - new_width) // 2, (canvas[1] - new_height) // 2
    image = cv2.resize(frame, (new_width, new_height), interpolation=cv2.INTER_LINEAR)
    borders = top, canvas[1] - new_height - top, left, canvas[0] - new_width - left
    image = cv2.copyMakeBorder(image, *borders, cv2.BORDER_CONSTANT, value=[manifest.pad_value] * 3)
    return image, np.array([left, top] * 2), np.array([width / new_width, height / new_height] * 2)


def in_source(boxes: Boxes, frame: Pixels, offset: np.ndarray, scale: np.ndarray) -> Boxes:
    return boxes._replace(xyxy=((boxes.xyxy - offset) * scale).clip(0, frame.shape[1::-1] * 2))


def opencv_nms(rows: np.ndarray, conf: float) -> Boxes:
    """NumPy's threshold and OpenCV's NMS on one image's decoded rows."""
    rows = rows[rows[:, 4] > conf]
    class_id = rows[:, 5:].argmax(axis=1)
    score = rows[:, 4] * rows[np.arange(len(rows)), 5 + class_id]
    ltwh = np.concatenate([rows[:, :2] - rows[:, 2:4] / 2, rows[:, 2:4]], axis=1)
    indices = cv2.dnn.NMSBoxesBatched(ltwh, score, class_id, conf, IOU)  # type: ignore[arg-type]
    kept = np.array(indices, np.intp)[:MAX_DETECTIONS]
    ltwh[:, 2:] += ltwh[:, :2]
    return Boxes(ltwh[kept], score[kept], class_id[kept])


def torchvision_nms(rows: Tensor, conf: float) -> Boxes:
    from torchvision.ops import nms

    rows = rows[rows[:, 4] > conf].float()
    score, class_id = (rows[:, 5:] * rows[:, 4:5]).max(dim=1)
    xyxy = torch.cat([rows[:, :2] - rows[:, 2:4] / 2, rows[:, :2] + rows[:, 2:4] / 2], dim=1)
    table = torch.cat([xyxy, score[:, None], class_id[:, None]], dim=1)[score > conf]
    kept = nms(table[:, :4] + table[:, 5:] * CLASS_OFFSET, table[:, 4], IOU)[:MAX_DETECTIONS]
    result = table[kept].cpu().numpy()
    return Boxes(result[:, :4], result[:, 4], result[:, 5].astype(int))


class DenseModel(nn.Module):
    """The fused network as flat code with in-place activations, and the decode of every cell."""

    def __init__(self, model: Model) -> None:
        super().__init__()
        network, self.manifest = Network(model), model.manifest
        for index, node in enumerate(model.graph.nodes):
            if node.op == ops.SILU:
                network.layers[index] = nn.SiLU(inplace=True)
            elif node.op == ops.LEAKY:
                network.layers[index] = nn.LeakyReLU(ops.LEAKY.slope, inplace=True)
        self.network = torch.fx.symbolic_trace(network)
        for index, level in enumerate(self.manifest.levels):
            rows, columns = self.manifest.grid(level)
            cells = torch.cartesian_prod(torch.arange(rows), torch.arange(columns)).flip(1)
            self.register_buffer(
                f"origin{index}", (cells - (level.scale_xy - 1) / 2) * level.stride
            )
            self.register_buffer(f"anchors{index}", torch.tensor(level.anchors).float()[:, None])

    def forward(self, images: Tensor) -> Tensor:
        tables = []
        for index, raw in enumerate(self.network(images)):
            level, fields = self.manifest.levels[index], self.manifest.fields
            logits = (
                raw.reshape(len(raw), len(level.anchors), fields, -1).transpose(2, 3).contiguous()
            )
            table = logits.sigmoid()
            origin, anchors = getattr(self, f"origin{index}"), getattr(self, f"anchors{index}")
            table[..., :2] = table[..., :2] * (level.scale_xy * level.stride) + origin
            squared = level.size_rule == "squared"
            table[..., 2:4] = (
                (table[..., 2:4] * 2) ** 2 if squared else logits[..., 2:4].exp()
            ) * anchors
            tables.append(table.flatten(1, 2))
        return torch.cat(tables, dim=1)


class Pytorch:
    """Baseline A, eager; or C, compiled and replayed as a CUDA graph."""

    def __init__(self, model: Model, gpu: bool, *, compiled: bool = False) -> None:
        torch.backends.cudnn.benchmark = True
        self._manifest = model.manifest
        self._device, self._dtype = ("cuda", torch.float16) if gpu else ("cpu", torch.float32)
        self._layout = torch.channels_last if compiled else torch.contiguous_format
        module = DenseModel(model).to(self._device, self._dtype, memory_format=self._layout)  # type: ignore[call-overload]
        self._run = module.requires_grad_(False)
        if compiled:
            torch.compiler.reset()
            self._run = self._graphed(torch.compile(module, dynamic=False))
        self._torchvision = importlib.util.find_spec("torchvision") is not None

    @torch.inference_mode()
    def detect(self, frames: Sequence[Pixels], conf: float) -> list[Boxes]:
        images, offsets, scales = zip(
            *(fit(frame, self._manifest) for frame in frames), strict=True
        )
        found = [
            torchvision_nms(rows, conf)
            if self._torchvision
            else opencv_nms(rows.float().cpu().numpy(), conf)
            for rows in self._run(self._input(images))
        ]
        return list(map(in_source, found, frames, offsets, scales))

    @torch.inference_mode()
    def network_seconds(self, frames: Sequence[Pixels], conf: float) -> float:
        batch = self._input([fit(frame, self._manifest)[0] for frame in frames])
        wait = torch.cuda.synchronize if self._device == "cuda" else lambda: None
        wait()
        return timed(lambda: (self._run(batch), wait()))

    def _input(self, images: Sequence[Pixels]) -> Tensor:
        if self._device == "cpu":
            return torch.from_numpy(blob(images))
        pixels = torch.stack([torch.from_numpy(image).cuda() for image in images])
        return (
            pixels.flip(3).permute(0, 3, 1, 2).to(self._dtype, memory_format=self._layout).div_(255)
        )

    @torch.inference_mode()
    def _graphed(self, module: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
        shape = self._manifest.batch.max, *self._manifest.input_shape
        images = torch.rand(shape, device="cuda").to(self._dtype, memory_format=self._layout)
        for _ in range(3):
            module(images)
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            table = module(images)

        def replay(batch: Tensor, _keep: object = module) -> Tensor:
            images.copy_(batch)
            graph.replay()
            return table

        return replay


class Exported:
    """Baselines B, D, E and F: plain ONNX in the decoded layout, between OpenCV and NumPy."""

    def __init__(self, manifest: Manifest, run: Callable[[np.ndarray], np.ndarray]) -> None:
        self._manifest, self.run = manifest, run

    def detect(self, frames: Sequence[Pixels], conf: float) -> list[Boxes]:
        images, offsets, scales = zip(
            *(fit(frame, self._manifest) for frame in frames), strict=True
        )
        found = [opencv_nms(rows, conf) for rows in self.run(blob(images))]
        return list(map(in_source, found, frames, offsets, scales))

    def network_seconds(self, frames: Sequence[Pixels], conf: float) -> float:
        batch = blob([fit(frame, self._manifest)[0] for frame in frames])
        return timed(lambda: self.run(batch))


def blob(images: Sequence[Pixels]) -> np.ndarray:
    """RGB, NCHW, 0 to 1. This is faster than `cv2.dnn.blobFromImages` or a NumPy transpose."""
    batch = np.empty((len(images), 3, *images[0].shape[:2]), np.float32)
    for planes, image in zip(batch, images, strict=True):
        for plane, channel in zip(planes, cv2.split(image)[::-1], strict=True):
            np.multiply(channel, np.float32(1 / 255), out=plane)
    return batch


def onnx_runtime(model: Model, gpu: bool, _: Path) -> Exported:
    provider = "CUDAExecutionProvider" if gpu else "CPUExecutionProvider"
    if provider not in onnxruntime.get_available_providers():
        raise ModuleNotFoundError("onnxruntime-gpu is not installed")
    if gpu:
        onnxruntime.preload_dlls()
    session = onnxruntime.InferenceSession(
        to_onnx(model, "decoded").SerializeToString(), providers=[provider]
    )
    if session.get_providers()[0] != provider:
        raise ModuleNotFoundError(f"{provider} did not load")
    return Exported(model.manifest, lambda batch: session.run(None, {"images": batch})[0])


def on_openvino(form: str, model: Model, _: bool, folder: Path) -> Exported:
    """`form` is `default` (bf16 where the CPU has it), `fp32` or `int8`."""
    (path := folder / "plain.onnx").write_bytes(to_onnx(model, "decoded").SerializeToString())
    network = (core := openvino.Core()).read_model(path)
    if form == "int8":
        network = nncf_quantised(network, model, calibration_images(folder))
    config = {"INFERENCE_PRECISION_HINT": "f32"} if form == "fp32" else {}
    request = core.compile_model(network, "CPU", config).create_infer_request()
    return Exported(
        model.manifest, lambda batch: request.infer(batch, share_inputs=True, share_outputs=True)[0]
    )


def nncf_quantised(network: Any, model: Model, images: Sequence[Path]) -> Any:
    """NNCF's post-training INT8 with the mixed preset, and the decode left in float."""
    os.environ["NNCF_CI"] = "1"  # or it reports usage
    import nncf

    nncf.set_log_level(logging.ERROR)

    batches = [
        blob([fit(load_image(path), model.manifest)[0]] * model.manifest.batch.max)
        for path in images
    ]
    steps = "(activated|offsets|centres|growth|sizes|bounded|table)"
    decode = nncf.Scope(patterns=[f".*/{steps}", "output"], validate=False)
    with redirect_stdout(sys.stderr):  # its progress bars
        return nncf.quantize(
            network,
            nncf.Dataset(batches),
            preset=nncf.QuantizationPreset.MIXED,
            subset_size=len(batches),
            ignored_scope=decode,
        )


def calibration_images(folder: Path) -> list[Path]:
    """The same that our own export calibrates on."""
    if (data := folder / GATE_DATA).exists():
        return choose_samples(data).calibration
    return [folder / CALIBRATION_FRAME]


def tensorrt(model: Model, _gpu: bool, _: Path) -> Exported:
    library, manifest = choose_builder(), model.manifest
    convert_to_half(proto := to_onnx(model, "decoded"))
    runtime = library.module.Runtime(library.logger)
    engine = runtime.deserialize_cuda_engine(build_plan(proto.SerializeToString(), manifest))
    if engine is None:
        raise ModuleNotFoundError(f"{library} does not run on this GPU")
    user_managed = library.module.ExecutionContextAllocationStrategy.USER_MANAGED
    context, stream = engine.create_execution_context(user_managed), torch.cuda.Stream()
    scratch = torch.empty(engine.device_memory_size_v2, dtype=torch.uint8, device="cuda")
    context.set_device_memory(scratch.data_ptr(), len(scratch))
    images = torch.empty(manifest.batch.max, *manifest.input_shape, device="cuda")
    table = torch.empty(manifest.batch.max, manifest.cells, manifest.fields, device="cuda")
    pinned = torch.empty_like(table, device="cpu").pin_memory()
    context.set_tensor_address("images", images.data_ptr())
    context.set_tensor_address("output", table.data_ptr())

    def run(batch: np.ndarray, _keep: object = (runtime, engine, scratch)) -> np.ndarray:
        with torch.cuda.stream(stream):
            images.copy_(torch.from_numpy(batch), non_blocking=True)
            context.execute_async_v3(stream.cuda_stream)
            pinned.copy_(table, non_blocking=True)
        stream.synchronize()
        return pinned.numpy()

    return Exported(manifest, run)


def timed(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


Factory = Callable[[Model, bool, Path], Contender]
_EAGER_AND_PLAIN: dict[str, Factory] = {
    "A: eager PyTorch": lambda model, gpu, _: Pytorch(model, gpu),
    "B: ONNX Runtime": onnx_runtime,
}
CPU_BASELINES = _EAGER_AND_PLAIN | {
    "OpenVINO FP32": partial(on_openvino, "fp32"),
    "E: OpenVINO": partial(on_openvino, "default"),
    "F: OpenVINO INT8": partial(on_openvino, "int8"),
}
GPU_BASELINES: dict[str, Factory] = _EAGER_AND_PLAIN | {
    "C: compiled PyTorch": lambda model, gpu, _: Pytorch(model, gpu, compiled=True),
    "D: TensorRT FP16": tensorrt,
}
