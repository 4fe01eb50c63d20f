"""Choose which values pass through Q/DQ, and for which of their readers."""

from collections.abc import Collection
from typing import NamedTuple

from onnx import NodeProto

from yoloship.export.quantise.topology import Topology


class Placement(NamedTuple):
    """A node is named by its first output."""

    reads: set[tuple[str, str]]  # (node, value): the node reads the value's Q/DQ copy
    gates: set[str]  # SiLU's sigmoids, whose range is known


def for_tensorrt(network: Topology, layers: Collection[str]) -> Placement:
    """TensorRT fuses a convolution with its activation, a residual sum and the next Q."""
    reads = {(layer, network.convolutions[layer].input[0]) for layer in layers}
    quantised = {value for _, value in reads}
    order = {value: index for index, value in enumerate(network.body_values)}
    for node in filter(network.adds, network.body):
        skip = min(node.input, key=lambda value: order.get(value, -1))
        if skip in quantised:
            reads.add((node.output[0], skip))
    return Placement(reads, set())


def for_cpu(network: Topology, layers: Collection[str], unsigned: Collection[str]) -> Placement:
    """ONNX Runtime uses an integer kernel for a node with Q/DQ on every input and output.

    `unsigned` are the values whose zero point is 0, so that Q itself is a ReLU.
    """
    wanted = _wanted_as_integers(network, layers)
    integer: set[str] = set()  # values that an integer kernel writes
    gates: set[str] = set()
    reads: set[tuple[str, str]] = set()

    def run_on_integers(node: NodeProto) -> None:
        reads.update((node.output[0], value) for value in network.data_inputs(node))
        integer.update(node.output)

    for node in network.body:
        name, inputs = node.output[0], network.data_inputs(node)
        if name in layers:
            run_on_integers(node)
            steps, _ = network.activation(name)
            result = steps[-1].output[0] if steps else None
            if result in unsigned and steps[0].op_type == "Relu":
                integer.remove(name)
                integer.add(steps[0].output[0])
            elif result in wanted:  # else float readers get it without a second rounding
                gates.update(step.output[0] for step in steps[:-1])
                for step in steps:
                    run_on_integers(step)
        elif network.copies(node):
            all_wanted = all(_wants(reader, layers, wanted) for reader in network.readers[name])
            if integer.issuperset(inputs) or all_wanted:
                run_on_integers(node)
        elif network.adds(node) and name in wanted and integer.issuperset(inputs):
            run_on_integers(node)
    reads.update((node.output[0], value) for value in integer for node in network.readers[value])
    return Placement(reads, gates)


def _wanted_as_integers(network: Topology, layers: Collection[str]) -> set[str]:
    """Values that reach a quantised convolution through copies and sums alone."""
    wanted: set[str] = set()
    for node in reversed(network.body):
        passes_on = network.copies(node) or network.adds(node)
        if node.output[0] in layers or (passes_on and not wanted.isdisjoint(node.output)):
            wanted.update(network.data_inputs(node))
    return wanted


def _wants(reader: NodeProto, layers: Collection[str], wanted: set[str]) -> bool:
    return reader.output[0] in (layers if reader.op_type == "Conv" else wanted)
