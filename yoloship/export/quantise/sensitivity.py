"""Rank layers by what quantising each one alone does to the best boxes of a few images."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from msgspec.structs import replace
from tqdm import tqdm

from yoloship.artefact.manifest import Manifest
from yoloship.data.records import spread
from yoloship.export.quantise.plan import QuantisationPlan, as_written
from yoloship.export.quantise.topology import Topology
from yoloship.runtime.backends import open_runner
from yoloship.runtime.decode import Floats, class_scores, decode_all
from yoloship.runtime.images import load_image
from yoloship.runtime.letterbox import Canvases, letterbox
from yoloship.runtime.runner import PLAIN, Runner

IMAGES = 4


def most_sensitive_first(
    network: Topology, plan: QuantisationPlan, reference: Runner, images: Sequence[Path]
) -> list[str]:
    manifest, layers, harm = reference.manifest, network.layers(plan.precision), {}
    canvases = letterbox(list(map(load_image, spread(images, IMAGES))), manifest)[0]
    expected = _table(reference, canvases)
    for layer in tqdm(layers, "sensitivity", leave=False, disable=None):
        alone = replace(plan, float_layers=tuple(set(layers) - {layer})).apply(network, manifest)
        found = _table(open_runner(as_written(alone), PLAIN), canvases)
        harm[layer] = _harm(found, expected, manifest)
    return sorted(layers, key=lambda layer: -harm[layer])


def _table(runner: Runner, canvases: Canvases) -> Floats:
    results = ([output[0] for output in runner.run_network(each[None])] for each in canvases)
    return np.concatenate([decode_all(outputs, runner.manifest) for outputs in results])


def _harm(found: Floats, expected: Floats, manifest: Manifest) -> float:
    """Squared changes of the scores, and of the boxes relative to their size and by their score."""
    scores, old = class_scores(found, manifest), class_scores(expected, manifest)
    moves = (found[:, :4] - expected[:, :4]) / (np.tile(expected[:, 2:4], 2) + 1)
    weighted = np.clip(moves, -1, 1) * old.max(axis=1, keepdims=True)
    return float(np.square(scores - old).sum() + np.square(weighted).sum())
