"""Rank layers by what quantising each one alone does to the best boxes of a few images."""

from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
from tqdm import tqdm

from yoloship.artefact.manifest import BOX_FIELDS
from yoloship.export.quantise.samples import spread
from yoloship.runtime.decode import OBJECTNESS, Floats, decode_all
from yoloship.runtime.images import load_image
from yoloship.runtime.letterbox import letterbox_batch
from yoloship.runtime.runner import CpuRunner, HostNetwork

IMAGES = 4


def most_sensitive_first(
    layers: Sequence[str],
    with_only: Callable[[str], HostNetwork],
    reference: HostNetwork,
    images: Sequence[Path],
) -> list[str]:
    """`with_only` gives the network with one layer quantised."""
    batch = letterbox_batch(list(map(load_image, spread(images, IMAGES))), reference.manifest)[0]
    expected = _table(reference, batch)
    harm = {
        layer: _harm(_table(with_only(layer), batch), expected)
        for layer in tqdm(layers, "sensitivity", leave=False, disable=None)
    }
    return sorted(layers, key=lambda layer: -harm[layer])


def _table(network: HostNetwork, batch: Floats) -> Floats:
    pipeline = CpuRunner(network)
    results = ([output[0] for output in pipeline.run_network(image[None])] for image in batch)
    return np.concatenate([decode_all(outputs, network.manifest) for outputs in results])


def _harm(found: Floats, expected: Floats) -> float:
    """Squared changes of the scores, and of the boxes relative to their size and by their score."""
    scores, old = (
        table[:, OBJECTNESS, None] * table[:, BOX_FIELDS:] for table in (found, expected)
    )
    moves = (found[:, :4] - expected[:, :4]) / (np.tile(expected[:, 2:4], 2) + 1)
    weighted = np.clip(moves, -1, 1) * old.max(axis=1, keepdims=True)
    return float(np.square(scores - old).sum() + np.square(weighted).sum())
