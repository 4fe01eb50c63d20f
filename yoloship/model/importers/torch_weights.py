"""A .pt or .pth file: tell pickled YOLOv7 modules, bubbliiiing's and bare state dicts apart."""

import logging
import re
from pathlib import Path

import msgspec

from yoloship.artefact.options import ModelOptions
from yoloship.errors import ModelError
from yoloship.model.architectures import ARCHITECTURES, describe
from yoloship.model.graph import Model
from yoloship.model.importers.bubbliiiing import is_bubbliiiing, read_bubbliiiing
from yoloship.model.importers.side_files import with_anchors, with_names_beside
from yoloship.model.importers.stored_tensors import StoredTensors
from yoloship.model.importers.torch_file import Tensor, TorchFile, open_torch_file
from yoloship.model.importers.torch_names import unprefixed
from yoloship.model.importers.unpickle import Record
from yoloship.model.importers.yolov7_modules import read_modules
from yoloship.model.importers.yolov7_yaml import read_yaml

# Where training scripts put the network, the averaged one first.
_NETWORK_KEYS = ("ema", "model", "state_dict", "model_state_dict")
_HEAD_KEY = re.compile(r"(model\.\d+)\.m\.0\.weight")
_ANCHORS_FILE = "yolo_anchors.txt"  # bubbliiiing's name for it

log = logging.getLogger(__name__)


def read_torch_weights(path: Path, options: ModelOptions) -> Model:
    """The caller applies --size, --names and --anchors."""
    try:
        with open_torch_file(path) as file:
            network = file.content
            if isinstance(network, dict):
                held = (network[key] for key in _NETWORK_KEYS if network.get(key) is not None)
                network = next(held, network)
            if isinstance(network, Record) and unprefixed(network.name) == "models.yolo.Model":
                _refuse_options(options, "cfg", "anchors")
                return read_modules(file, network)
            tensors = _state_dict(file, network)
            if is_bubbliiiing(tensors):
                _refuse_options(options, "cfg")
                model, has_anchors = read_bubbliiiing(tensors), False
            else:
                model, has_anchors = _read_bare(path, StoredTensors(tensors), options)
    except msgspec.ValidationError as error:
        raise ModelError(f"{path}: damaged, or not a YOLOv7 checkpoint: {error}.") from error
    except ModelError as error:
        raise ModelError(f"{path}: {str(error).rstrip('.')}.") from error

    if not has_anchors and options.anchors is None:
        if (beside := path.with_name(_ANCHORS_FILE)).is_file():
            log.info("Anchors from %s.", beside)
            model = with_anchors(model, beside)
        else:
            log.warning(
                "%s has no anchors: using the default ones. Give yours with --anchors.", path
            )
    return with_names_beside(model, path) if options.names is None else model


def _refuse_options(options: ModelOptions, *names: str) -> None:
    for name in names:
        if getattr(options, name) is not None:
            raise ModelError(f"--{name} does not apply, since the file itself settles that")


def _state_dict(file: TorchFile, network: object) -> dict[str, Tensor]:
    items = network.items() if isinstance(network, dict) else ()
    # DistributedDataParallel and torch.compile each add a prefix.
    tensors = {
        re.sub(r"^(module\.|_orig_mod\.)+", "", str(key)): tensor
        for key, value in items
        if (tensor := file.tensor(value))
    }
    if not tensors:
        raise ModelError("a PyTorch file, but it holds neither a YOLOv7 model nor a state dict")
    return tensors


def _read_bare(path: Path, stored: StoredTensors, options: ModelOptions) -> tuple[Model, bool]:
    """A state dict in upstream's keys, and whether it holds anchors."""
    heads = [match[1] for key in stored.tensors if (match := _HEAD_KEY.fullmatch(key))]
    if not heads:
        first = next(iter(stored.tensors))[:200]
        raise ModelError(f"its keys, such as {first!r}, are not those of a YOLOv7 model")
    if not any(key.endswith(".running_var") for key in stored.tensors):
        stored.drop_folded_implicit()
    if has_anchors := f"{heads[0]}.anchor_grid" in stored.tensors:
        _refuse_options(options, "anchors")

    if options.cfg is None:
        model = _recognised(path, stored, heads[0])
    elif (name := str(options.cfg).lower()) in ARCHITECTURES:
        model = describe(name, stored=stored)
    else:
        model = read_yaml(Path(options.cfg), stored=stored)
    if not has_anchors and f"{heads[0]}.anchors" in stored.tensors:
        raise ModelError("it has anchors but no anchor_grid, as in YOLOv5, which is not supported")
    return stored.load(model), has_anchors


def _recognised(path: Path, stored: StoredTensors, head: str) -> Model:
    """The YAML named like the weights, or else the built-in network with these keys."""
    for beside in (path.with_suffix(".yaml"), path.with_suffix(".yml")):
        if beside.is_file():
            log.info("Layers from %s.", beside)
            return read_yaml(beside, stored=stored)
    for name in ARCHITECTURES:
        try:
            model = describe(name, stored=stored)
        except ModelError:
            continue  # its keys or shapes are another network's
        if model.graph.outputs[0].startswith(f"{head}."):
            if name == "yolov7-tiny":
                log.warning(
                    "%s does not record its activation: using yolov7-tiny's LeakyReLU. "
                    "For SiLU, add --cfg yolov7-tiny-silu.",
                    path,
                )
            return model
    raise ModelError("its tensors fit no built-in YOLOv7. Name its model YAML with --cfg")
