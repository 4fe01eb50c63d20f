"""The classes and functions that the pickle of a supported PyTorch file may name."""

import re

import numpy as np

from yoloship.errors import ModelError
from yoloship.model.importers.yolov7_rows import HEADS, TORCH_ACTIVATIONS

STORAGE_TYPES = {
    f"torch.{name}Storage": np.dtype(code)
    for name, code in {
        **{"Half": "<f2", "Float": "<f4", "Double": "<f8", "BFloat16": "<u2"},
        **{"Long": "<i8", "Int": "<i4", "Byte": "u1", "Bool": "?"},
    }.items()
}
TENSOR = "torch._utils._rebuild_tensor_v2"
PARAMETERS = ("torch._utils._rebuild_parameter", "torch._utils._rebuild_parameter_with_state")
_NAMES_BY_MODULE = {
    "collections": ["OrderedDict"],
    "__builtin__": ["set", "getattr"],
    "builtins": ["set", "getattr"],
    "_codecs": ["encode"],
    "numpy": ["ndarray", "dtype"],
    "numpy.core.multiarray": ["_reconstruct", "scalar"],
    "numpy._core.multiarray": ["_reconstruct", "scalar"],
    "torch": ["Size"],
    "models.yolo": ["Model", *HEADS],
    "models.common": [
        *("Concat", "Conv", "DownC", "ImplicitA", "ImplicitM", "MP"),
        *("ReOrg", "RepConv", "SP", "SPPCSPC", "Shortcut"),
    ],
    "torch.nn.modules.activation": list(TORCH_ACTIVATIONS),
    "torch.nn.modules.batchnorm": ["BatchNorm2d", "SyncBatchNorm"],
    "torch.nn.modules.container": ["ModuleList", "Sequential"],
    "torch.nn.modules.conv": ["Conv2d"],
    "torch.nn.modules.linear": ["Identity"],
    "torch.nn.modules.pooling": ["MaxPool2d"],
    "torch.nn.modules.upsampling": ["Upsample"],
}
_ALLOWED = {TENSOR, *PARAMETERS, *STORAGE_TYPES} | {
    f"{module}.{name}" for module, names in _NAMES_BY_MODULE.items() for name in names
}
# What a refused name tells of a file, by how it starts.
_OTHER_MODELS = {
    ("ultralytics.",): "an Ultralytics model (YOLOv8 or later)",
    ("models.yolo.IKeypoint",): "a pose model",
    ("models.yolo.Segment", "models.yolo.ISegment", "models.yolo.MT"): "a segmentation model",
    ("models.yolo.DetectionModel", "models.common.C3", "models.common.Focus"): "a YOLOv5 model",
    ("__torch__",): "a TorchScript file",
}


def unprefixed(name: str) -> str:
    """A fork that is a package saves `fork.models.yolo.Model`."""
    if name.startswith("ultralytics."):
        return name
    return re.sub(r"^.+\.(?=models\.(yolo|common)\.\w+$)", "", name)


def admit(name: str) -> None:
    """Raise ModelError for a dotted name that is off the list."""
    if (name := unprefixed(name)) in _ALLOWED:
        return
    for starts, what in _OTHER_MODELS.items():
        if name.startswith(starts):
            raise ModelError(f"it holds {name[:200]}, so it is {what}, which is not supported")
    raise ModelError(
        f"its pickle names {name[:200]!r}, which is not part of a supported YOLOv7 checkpoint. "
        "Nothing in the file was run"
    )
