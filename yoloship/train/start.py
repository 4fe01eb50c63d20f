"""Fit a model to a dataset before the first step: anchors, head biases and frozen layers."""

import logging
import re
from collections.abc import Set
from dataclasses import replace
from itertools import islice

import msgspec
import numpy as np

from yoloship.artefact.manifest import BOX_FIELDS
from yoloship.data.anchors import GOOD_COVERAGE, anchor_coverage, fit_anchors
from yoloship.data.records import Split
from yoloship.errors import YoloshipError
from yoloship.model.graph import Model
from yoloship.model.initialise import head_convolution
from yoloship.runtime.decode import OBJECTNESS
from yoloship.train.recipe import Recipe

# About what SimOTA gives an object on each level early in a run, weighted by their overlap.
POSITIVES_PER_LEVEL = 0.5

logger = logging.getLogger(__name__)


def has_new_heads(model: Model, loaded: Set[str]) -> bool:
    """False if the heads were trained, even for other classes; true for a backbone alone."""
    return not loaded or any(key.endswith(".running_var") for key in model.weights.keys() - loaded)


def with_suitable_anchors(
    model: Model, new_heads: bool, split: Split, recipe: Recipe, seed: int
) -> Model:
    """Report the anchors' coverage, and refit them if the recipe allows and it helps.

    `auto` refits for new heads, and otherwise only where coverage is poor.
    """
    manifest = model.manifest
    view = split, manifest.canvas, manifest.resize
    anchors = np.array([anchor for level in manifest.levels for anchor in level.anchors])
    coverage = anchor_coverage(*view, anchors, recipe.anchor_ratio)
    logger.info(f"The model's anchors cover {coverage:.1%} of the boxes at {manifest.canvas}.")
    always = recipe.anchors == "fit" or (recipe.anchors == "auto" and new_heads)
    if always or (recipe.anchors == "auto" and coverage < GOOD_COVERAGE):
        fitted = fit_anchors(*view, anchors, recipe.anchor_ratio, seed=seed)
        reached = anchor_coverage(*view, fitted, recipe.anchor_ratio)
        if always or reached > coverage:
            pairs, coverage = map(tuple, fitted.tolist()), reached
            levels = [
                msgspec.structs.replace(level, anchors=tuple(islice(pairs, len(level.anchors))))
                for level in manifest.levels
            ]
            model = model.with_manifest(levels=tuple(levels))
            logger.info(f"Training with anchors fitted to the data, which cover {coverage:.1%}.")
    if coverage < GOOD_COVERAGE:
        fate = "take their nearest" if recipe.match_all else "are rarely learnt"
        fix = "--set anchors=fit refits them" if recipe.anchors == "keep" else "try another --size"
        logger.warning(f"{1 - coverage:.1%} of the boxes fit no anchor and {fate}; {fix}.")
    return model


def with_data_priors(model: Model, split: Split) -> Model:
    """Start each head at the dataset's density of objects and its share of each class."""
    graph, manifest = model.graph, model.manifest
    classes = np.concatenate([sample.class_id[~sample.crowd] for sample in split.samples])
    counts = np.bincount(classes, minlength=len(manifest.names)) + 1
    weights = dict(model.weights)
    for outputs in (graph.outputs, graph.aux_outputs):
        for output, level in zip(outputs, manifest.levels, strict=False):
            key = f"{head_convolution(graph, output).name}.bias"
            if key in weights:
                slots = len(split.samples) * len(level.anchors) * np.prod(manifest.grid(level))
                weights[key] = weights[key].copy()
                bias = weights[key].reshape(-1, manifest.fields)
                bias[:, OBJECTNESS] = _logit(POSITIVES_PER_LEVEL * len(classes) / slots)
                bias[:, BOX_FIELDS:] = _logit(counts / counts.sum())
    return replace(model, weights=weights)


def _logit(share: np.ndarray | np.floating) -> np.ndarray:
    bounded = np.clip(share, 1e-5, 0.9)
    return np.log(bounded / (1 - bounded))


def frozen_nodes(model: Model, loaded: Set[str], layers: int) -> tuple[str, ...]:
    """The nodes of the first `layers` layers, as the cfg or yaml numbers them, that were loaded."""
    if not layers:
        return ()
    owners = {key.rpartition(".")[0] for key in model.weights}
    fresh = {key.rpartition(".")[0] for key in model.weights.keys() - loaded}
    wanted = {name for name in owners if (n := re.search(r"\d+", name)) and int(n[0]) < layers}
    if not wanted - fresh:
        raise YoloshipError(
            f"--freeze {layers}: those layers hold no trained weights, so they would stay random. "
            "Give a weight file as --model, or do not freeze."
        )
    if wanted - fresh == owners:
        raise YoloshipError(f"--freeze {layers} leaves nothing to train.")
    if wanted & fresh:
        logger.warning(
            f"{len(wanted & fresh)} new parts of the first {layers} layers stay unfrozen."
        )
    return tuple(sorted(wanted - fresh))
