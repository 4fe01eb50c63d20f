"""Seeded starting weights for any graph."""

import math
from dataclasses import replace

import numpy as np

from yoloship.artefact.manifest import BOX_FIELDS, Manifest
from yoloship.model import ops
from yoloship.model.graph import Graph, Model, Node, Weights, infer_shapes, tensor_shapes

# The published priors: 8 objects on each level of a 640 px image, and 0.6 shared by the classes.
PRIOR_OBJECTS, PRIOR_SIDE, PRIOR_CLASS_MASS = 8, 640, 0.6


def fill_missing_weights(model: Model, seed: int = 0) -> Model:
    weights = initial_weights(model.graph, model.manifest, seed) | model.weights
    return replace(model, weights=weights)


def initial_weights(graph: Graph, manifest: Manifest, seed: int = 0) -> Weights:
    """PyTorch's default distributions, with head biases that start at "mostly background"."""
    random = np.random.default_rng(seed)
    shapes = infer_shapes(graph, manifest.canvas)
    weights: Weights = {}
    for node in graph.nodes:
        tensors = tensor_shapes(node.op, shapes[node.inputs[0]].channels)
        for tensor, shape in tensors.items():
            if isinstance(node.op, ops.Conv):
                bound = 1 / math.sqrt(math.prod(tensors["weight"][1:]))
                value = (2 * random.random(shape, np.float32) - 1) * bound
            elif isinstance(node.op, ops.BatchNorm):
                value = np.full(shape, tensor in ("weight", "running_var"), np.float32)
            else:
                value = random.normal(isinstance(node.op, ops.Scale), 0.02, shape).astype(
                    np.float32
                )
            weights[f"{node.name}.{tensor}"] = value
    for outputs in (graph.outputs, graph.aux_outputs):
        for output, level in zip(outputs, manifest.levels, strict=False):
            if (key := f"{head_convolution(graph, output).name}.bias") in weights:
                bias = weights[key].reshape(-1, manifest.fields)
                bias[:, BOX_FIELDS - 1] += math.log(
                    PRIOR_OBJECTS / (PRIOR_SIDE / level.stride) ** 2
                )
                bias[:, BOX_FIELDS:] += math.log(PRIOR_CLASS_MASS / (len(manifest.names) - 0.99))
    return weights


def head_nodes(graph: Graph, output: str) -> list[Node]:
    """The convolution that produces a raw map, then whatever lies between it and the map."""
    nodes = {node.name: node for node in graph.nodes}
    chain = [nodes[output]]
    while not isinstance(chain[0].op, ops.Conv):
        chain.insert(0, nodes[chain[0].inputs[0]])
    return chain


def head_convolution(graph: Graph, output: str) -> Node:
    return head_nodes(graph, output)[0]
