"""Every setting of a training run that is not the model, the data or the run's length."""

import difflib
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from yoloship.artefact.foreign_yaml import read_yaml_tree
from yoloship.errors import YoloshipError
from yoloship.files import PathLike

MAX_RECIPE_BYTES = 1 << 16

Share = Annotated[float, Meta(ge=0, le=1)]
BelowOne = Annotated[float, Meta(ge=0, lt=1)]
Amount = Annotated[float, Meta(ge=0, le=1e6)]
Count = Annotated[int, Meta(ge=0)]
AtLeastOne = Annotated[int, Meta(ge=1)]


class Recipe(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """The defaults are the `auto` preset. None means: choose from the size of the run."""

    optimizer: Literal["muon", "adamw", "sgd"] = "muon"
    lr: Amount | None = None
    adam_lr: Amount | None = None  # with Muon: the rate of heads, biases and BN
    momentum: BelowOne = 0.9
    weight_decay: Amount | None = None
    schedule: Literal["linear", "cosine"] = "linear"
    final_lr: Share = 0.02  # as a share of `lr`
    warmup_epochs: Amount = 3.0
    warmup_steps: Count = 20  # the least; warm-up never takes over a fifth of the run
    warmup_momentum: BelowOne | None = None
    warmup_bias_lr: Amount = 0.0
    nominal_batch: AtLeastOne | None = None  # accumulate gradients up to this many images
    ema_decay: BelowOne | None = None
    recalibrate: Count | None = None  # plain images that set BN statistics before validating
    precision: Literal["auto", "fp32", "bf16", "fp16"] = "auto"
    freeze: Count = 0  # leading layers
    patience: Count = 0  # stop after so many epochs without a better AP; 0 never stops
    validate_every: AtLeastOne | None = None  # epochs

    loss: Literal["simota", "plain", "yolov3"] = "simota"
    normalise: Literal["positives", "level"] = "positives"
    box: Amount = 5.0
    objectness: Amount = 1.0
    classes: Amount = 1.0
    top: AtLeastOne = 10
    anchor_ratio: Annotated[float, Meta(gt=1, le=1e6)] = 4.0
    match_all: bool = True
    label_smoothing: Share = 0.0
    class_positive_weight: Amount = 1.0
    objectness_positive_weight: Amount = 1.0
    focal_gamma: Amount = 0.0
    anchors: Literal["auto", "fit", "keep"] = "auto"
    data_priors: bool = True  # start a new head at the dataset's object and class frequencies

    mosaic: Share = 1.0
    mosaic_nine: Share = 0.0  # of the mosaics
    close_mosaic: Share = 0.3  # the end of the run that has no mosaic or mixup
    closing_strength: Share = 0.4  # of the warp in that part
    mixup: Share = 0.0
    scale: BelowOne = 0.3
    translate: Share = 0.1
    rotate: Annotated[float, Meta(ge=0, le=180)] = 0.0
    shear: Annotated[float, Meta(ge=0, le=45)] = 0.0
    perspective: Annotated[float, Meta(ge=0, le=0.001)] = 0.0
    min_visible: BelowOne = 0.25  # of a box's area, for it to keep its label
    hue: Share = 0.015
    saturation: Share = 0.4
    brightness: Share = 0.3
    flip_horizontal: Share = 0.5
    flip_vertical: Share = 0.0
    start_size: Annotated[float, Meta(gt=0, le=1)] = 0.6  # of the canvas; full when mosaic closes
    multi_scale: BelowOne = 0.0  # each batch's size varies by up to this share


_PUBLISHED = {
    "optimizer": "sgd",
    "lr": 0.01,
    "momentum": 0.937,
    "weight_decay": 5e-4,
    "schedule": "cosine",
    "final_lr": 0.1,
    "warmup_steps": 1000,
    "warmup_momentum": 0.8,
    "warmup_bias_lr": 0.1,
    "nominal_batch": 64,
    "ema_decay": 0.9999,
    "recalibrate": 0,
    "validate_every": 1,
    "normalise": "level",
    "box": 0.05,
    "objectness": 0.7,
    "classes": 0.3,
    "match_all": False,
    "data_priors": False,
    "mosaic_nine": 0.2,
    "close_mosaic": 0.0,
    "mixup": 0.15,
    "scale": 0.9,
    "translate": 0.2,
    "min_visible": 0.1,
    "saturation": 0.7,
    "brightness": 0.4,
    "start_size": 1.0,
}
_TINY = {"final_lr": 0.01, "objectness": 1.0, "classes": 0.5, "translate": 0.1, "scale": 0.5}
_YOLOV3 = {"loss": "yolov3", "optimizer": "adamw", "lr": 1e-4, "momentum": 0.9, "mosaic": 0.0}
_YOLOV3 |= {"warmup_momentum": None, "warmup_bias_lr": 0.0, "nominal_batch": 1, "scale": 0.35}

PRESETS: dict[str, dict[str, Any]] = {
    "auto": {},
    "coco-p5": _PUBLISHED,
    "coco-p6": _PUBLISHED | {"final_lr": 0.2},
    "coco-tiny": _PUBLISHED | _TINY | {"mixup": 0.05},
    "custom": _PUBLISHED | {"scale": 0.5, "mixup": 0.0},
    "yolov3": _PUBLISHED | _TINY | _YOLOV3,
}


def load_recipe(source: PathLike, overrides: Mapping[str, object]) -> Recipe:
    """A preset, or a YAML file of settings that may name a `preset`, with changes on top."""
    if str(source).lower() in PRESETS:
        return changed(Recipe(), PRESETS[str(source).lower()] | dict(overrides))
    path, presets = Path(source), ", ".join(PRESETS)
    if not path.is_file():
        raise YoloshipError(f"Recipe {source}: neither a file nor one of {presets}.")
    settings = read_yaml_tree(path, YoloshipError, MAX_RECIPE_BYTES)[0] or {}
    if not isinstance(settings, dict):
        raise YoloshipError(f"{path}: expected lines of `setting: value`.")
    preset = settings.pop("preset", "auto")
    if not isinstance(preset, str) or preset.lower() not in PRESETS:
        raise YoloshipError(f"{path}: `preset` must be one of {presets}.")
    return changed(changed(Recipe(), PRESETS[preset.lower()] | settings, f"{path}: "), overrides)


def changed(recipe: Recipe, changes: Mapping[str, object], origin: str = "") -> Recipe:
    """Apply and validate changes. Values may be text, as typed on a command line."""
    settings = msgspec.structs.asdict(recipe)
    for key, value in changes.items():
        name = str(key).strip().lower().replace("-", "_")
        if name not in settings:
            nearest = difflib.get_close_matches(name, settings, 1)
            hint = f"Did you mean '{nearest[0]}'?" if nearest else "docs/training.md lists them."
            raise YoloshipError(f"{origin}'{key}' is not a training setting. {hint}")
        settings[name] = _typed(value) if isinstance(value, str) else value
    try:
        return msgspec.convert(settings, Recipe, strict=False)
    except msgspec.ValidationError as error:
        raise YoloshipError(f"{origin}Bad training setting: {error}.") from error


def _typed(text: str) -> object:
    try:
        return float(text)
    except ValueError:
        return text.strip().lower()


def adapted(
    recipe: Recipe, images: int, validation_images: int, batch: int, epochs: int, fine_tuning: bool
) -> Recipe:
    """Fill in the settings that follow from the size of the run."""
    steps = epochs * math.ceil(images / batch)
    # Accumulating trades optimiser steps for less noise, which only a long run can afford.
    nominal_batch = recipe.nominal_batch or max(batch, min(64, steps * batch // 20_000))
    updates = max(1, steps // max(1, round(nominal_batch / batch)))
    # A longer run travels as far with shorter steps.
    pace = min(1.0, (400 / updates) ** 0.35) * (0.5 if fine_tuning else 1.0)
    rates = {"muon": 0.04 * pace, "adamw": 0.003 * pace, "sgd": 0.01}
    recalibrate = min(images, max(64, images // 20), 2048)
    # An image costs about half as much to validate as to train on; this keeps it under a tenth.
    interval = math.ceil(5 * (validation_images + recalibrate) / images)
    choices = {
        "recalibrate": recalibrate,
        "validate_every": min(interval, 10, recipe.patience or 10),
        "nominal_batch": nominal_batch,
        "lr": rates[recipe.optimizer],
        "adam_lr": 0.01 * pace,
        "weight_decay": 5e-4 if recipe.optimizer == "sgd" else 0.05,
        "ema_decay": min(0.9999, 1 - 1 / max(1.0, 0.03 * updates)),
    }
    unset = {key: value for key, value in choices.items() if getattr(recipe, key) is None}
    return msgspec.structs.replace(recipe, **unset)


def settled(setting: float | None) -> float:
    """Read a setting that `adapted` has filled in."""
    assert setting is not None
    return setting
