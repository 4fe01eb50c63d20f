"""Give a model other classes before it is fine-tuned."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from msgspec.structs import replace as edited

from yoloship.artefact.manifest import BOX_FIELDS
from yoloship.model.graph import Model, tensor_shapes
from yoloship.model.initialise import fill_missing_weights, head_nodes


def with_classes(model: Model, names: Sequence[str], seed: int) -> tuple[Model, frozenset[str]]:
    """Return a model with these classes and all its weights, and the keys that were kept whole.

    `model` may lack some or all of its weights. Its heads keep their rows for the box, the
    objectness and each class whose name stays.
    """
    old, graph = model.manifest, model.graph
    new = edited(old, names=tuple(names))
    if new.names != old.names:
        # YOLOv7 scores one class by objectness alone. Darknet always multiplies.
        alone = len(names) == 1 and model.darknet is None
        new = edited(new, score_rule="objectness" if alone else "product")
    fields = {index: index for index in range(BOX_FIELDS)}  # new to old
    if old.score_rule == "product":
        known = {name.casefold(): index for index, name in enumerate(old.names, BOX_FIELDS)}
        wanted = enumerate((name.casefold() for name in names), BOX_FIELDS)
        fields |= {index: known[name] for index, name in wanted if name in known}

    nodes, kept = {node.name: node for node in graph.nodes}, dict(model.weights)
    old_heads = {}  # each as (anchors, fields, values)
    for outputs in (graph.outputs, graph.aux_outputs) if new.names != old.names else ():
        for output, level in zip(outputs, old.levels, strict=False):
            anchors, chain = len(level.anchors), head_nodes(graph, output)
            conv = chain[0]
            nodes[conv.name] = edited(conv, op=edited(conv.op, channels=anchors * new.fields))
            for key in (f"{n.name}.{tensor}" for n in chain for tensor in tensor_shapes(n.op, 1)):
                if key in kept:
                    old_heads[key] = kept.pop(key).reshape(anchors, old.fields, -1)

    graph = edited(graph, nodes=tuple(nodes.values()))
    result = fill_missing_weights(replace(model, graph=graph, weights=kept, manifest=new), seed)
    for key, rows in old_heads.items():
        fresh = np.reshape(result.weights[key], (len(rows), new.fields, -1))  # a view
        fresh[:, list(fields)] = rows[:, list(fields.values())]
    return result, frozenset(kept)
