"""Seeded weights that behave like trained ones, for networks with no trained file at hand."""

from dataclasses import replace

import numpy as np
import torch

from yoloship.artefact.manifest import Canvas
from yoloship.model.graph import Model
from yoloship.model.network import Network
from yoloship.model.passes.fuse import fuse
from yoloship.runtime.backends import open_runner
from yoloship.runtime.images import Pixels
from yoloship.runtime.letterbox import as_floats, letterbox
from yoloship.runtime.probe import structured_picture
from yoloship.runtime.runner import PLAIN

# With this spread of objectness logits, 0.001 admits some 20 times the cells that 0.25 does.
OBJECTNESS_SPREAD = 5.0


def lively(model: Model, seed: int = 0) -> Model:
    """The model with perturbed BN statistics of real activations, so that it responds and detects.

    Fresh weights lose the input within a few layers, and would hide most faults.
    """
    random = np.random.default_rng(seed)
    network = Network(model).train()
    for layer in network.layers:
        if isinstance(layer, torch.nn.BatchNorm2d):
            layer.momentum = 1.0
    small = model.with_manifest(canvas=Canvas(128, 128)).manifest
    pictures = [structured_picture(small.canvas, variant) for variant in range(4)]
    with torch.no_grad():
        network(torch.from_numpy(as_floats(letterbox(pictures, small)[0])))
    weights = network.weights()
    for key, value in weights.items():
        if key.endswith("running_var"):
            stem = key.removesuffix("running_var")
            value *= random.uniform(1.1, 1.6, value.shape)
            weights[stem + "weight"] *= random.uniform(0.7, 1.1, value.shape)
            weights[stem + "bias"] += random.normal(0.3, 0.2, value.shape)
        elif ".m." in key:
            weights[key] = value * 8 if key.endswith("weight") else np.full_like(value, -0.5)
    return replace(model, weights=weights)


def with_candidates(model: Model, frame: Pixels, count: int) -> Model:
    """The fused model, with objectness set so that about `count` cells of `frame` pass 0.25."""
    model = fuse(model)
    manifest, weights = model.manifest, {key: value.copy() for key, value in model.weights.items()}
    maps = open_runner(model, PLAIN).run_network(letterbox([frame], manifest)[0])
    objectness = slice(4, None, manifest.fields)
    for output, raw in zip(model.graph.outputs, maps, strict=True):
        logits = raw[0, objectness].reshape(len(raw[0, objectness]), -1)
        gain = OBJECTNESS_SPREAD / logits.std(axis=1)
        cut = np.quantile(logits, 1 - count / manifest.cells, axis=1)
        weights[f"{output}.weight"][objectness] *= gain[:, None, None, None]
        bias = weights[f"{output}.bias"]
        bias[objectness] = (bias[objectness] - cut) * gain - 1  # sigmoid(-1) is just over 0.25
    return replace(model, weights=weights)
