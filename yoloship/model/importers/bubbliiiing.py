"""bubbliiiing's l and x are yolov7 and yolov7x, with named modules in place of numbered ones."""

from yoloship.errors import ModelError
from yoloship.model.architectures import describe
from yoloship.model.graph import Model
from yoloship.model.importers.stored_tensors import StoredTensors
from yoloship.model.importers.torch_file import Tensor

_STEM = "stem.0.conv.weight"


def is_bubbliiiing(tensors: dict[str, Tensor]) -> bool:
    return _STEM in tensors or f"backbone.{_STEM}" in tensors


def read_bubbliiiing(tensors: dict[str, Tensor]) -> Model:
    """A whole model, or the first layers of one from a backbone file."""
    if backbone_only := _STEM in tensors:
        tensors = {f"backbone.{key}": tensor for key, tensor in tensors.items()}
    extra_large = any(key.startswith("backbone.dark2.1.cv3.5.") for key in tensors)
    numbers = _numbered(depth=6 if extra_large else 4)
    renamed = {}
    for key, tensor in tensors.items():
        parts = key.split(".", 5)
        module = next((m for n in range(1, 6) if (m := ".".join(parts[:n])) in numbers), None)
        if module is None:
            raise ModelError(f"tensor {key[:200]} is no part of bubbliiiing's YOLOv7 l or x")
        renamed[f"model.{numbers[module]}{key.removeprefix(module)}"] = tensor
    stored, name = StoredTensors(renamed), "bubbliiiing-x" if extra_large else "bubbliiiing-l"
    return stored.load(describe(name, stored=None if backbone_only else stored))


def _numbered(depth: int) -> dict[str, str]:
    """Each module's layer number. `depth` is the length of an ELAN's chain."""
    unnamed = [""]  # a layer without weights

    def elan(name: str) -> list[str]:
        chain = [f"{name}.cv3.{index}" for index in range(depth)]
        return [f"{name}.cv1", f"{name}.cv2", *chain, *unnamed, f"{name}.cv4"]

    def transition(name: str) -> list[str]:
        return [*unnamed, f"{name}.cv1", f"{name}.cv2", f"{name}.cv3", *unnamed]

    layers = [*(f"backbone.stem.{index}" for index in range(3)), "backbone.dark2.0"]
    layers += elan("backbone.dark2.1")
    for stage in (3, 4, 5):
        layers += transition(f"backbone.dark{stage}.0") + elan(f"backbone.dark{stage}.1")
    layers.append("sppcspc")
    for step in (1, 2):
        layers += [f"conv_for_P{6 - step}", *unnamed, f"conv_for_feat{3 - step}", *unnamed]
        layers += elan(f"conv3_for_upsample{step}")
    for step in (1, 2):
        layers += transition(f"down_sample{step}") + elan(f"conv3_for_downsample{step}")
    layers += [f"rep_conv_{number}" for number in (1, 2, 3)]
    heads = {f"yolo_head_P{level + 3}": f"{len(layers)}.m.{level}" for level in range(3)}
    return {name: str(index) for index, name in enumerate(layers) if name} | heads
