"""What the ONNX writer makes of each operator and layout, against PyTorch."""

from collections import Counter
from typing import get_args

import numpy as np
import onnx
import pytest

from tests.runtime.toy import toy_model, with_weight
from tests.support import LEVELS, slow_decode, small_model
from yoloship.artefact.manifest import BatchRange, Level
from yoloship.artefact.onnx_session import open_session
from yoloship.export.onnx.writer import to_onnx
from yoloship.model import ops
from yoloship.model.backends.pytorch import TorchNetwork
from yoloship.model.passes.fuse import fuse
from yoloship.model.passes.rewrite import optimise
from yoloship.runtime.probe import relative_error

OPERATORS = {
    "conv": ops.Conv(6, 3, 1, 1, bias=True),
    "strided_conv": ops.Conv(6, 3, 2, 1),
    "depthwise_conv": ops.Conv(8, 5, 1, 2, groups=8),
    "dilated_conv": ops.Conv(6, 3, 1, 2, dilation=2),
    "batch_norm": ops.BatchNorm(0.1),
    **{kind: ops.Activation(kind, 0.2) for kind in get_args(ops.ActivationKind)},
    "shift": ops.Shift(),
    "scale": ops.Scale(),
    "add": ops.Add(),
    "global_average_pool": ops.GlobalAveragePool(),
    "scale_channels": ops.ScaleChannels(),
    "concat": ops.Concat(),
    "slice": ops.Slice(2, 7),
    "pool": ops.MaxPool(2, 2),
    "same_size_pool": ops.MaxPool(5, 1, 2, 2),
    "darknet_pool": ops.MaxPool(2, 1, 0, 1),
    "upsample": ops.Upsample(2),
    "space_to_depth": ops.SpaceToDepth(),
}


def run_both(model, layout="heads"):
    model = model.with_manifest(batch=BatchRange(1, 1, 4))
    onnx.checker.check_model(proto := to_onnx(model, layout), full_check=True)
    batch = np.random.default_rng(0).random((2, *model.manifest.input_shape), np.float32)
    return open_session(proto, "file").run(None, {"images": batch}), TorchNetwork(model).run(batch)


def test_the_table_holds_every_operator():
    assert {type(op) for op in OPERATORS.values()} == set(get_args(ops.Op))


@pytest.mark.parametrize("op", OPERATORS.values(), ids=list(OPERATORS))
def test_each_operator_equals_pytorchs(op):
    def middle(net, x):
        wide = net.add("wide", ops.Conv(8), x)
        if isinstance(op, ops.GlobalAveragePool | ops.ScaleChannels):  # they come as a pair
            means = net.add("means", ops.GlobalAveragePool(), wide)
            return net.add("scaled", ops.ScaleChannels(), x, means)
        others = ["stem.conv", x] if isinstance(op, ops.Add | ops.Concat) else []
        return net.add("tested", op, wide, *others)

    stride = 4 if isinstance(op, ops.Upsample) else 16
    model = toy_model(levels=(Level(stride, ((9, 9),)),), middle=middle)
    # Values of both signs and past 6 reach every piece of each activation.
    found, expected = run_both(with_weight(model, "wide.weight", lambda weight: weight * 3))

    assert relative_error(found[0], expected[0]) < 1e-4


@pytest.mark.parametrize("size", ["96x32", "32x96"])
@pytest.mark.parametrize("rule", [(2.0, "squared"), (1.05, "exp")], ids=["yolov7", "darknet"])
def test_the_decoded_layout_is_the_loop_over_every_cell(size, rule):
    model = toy_model(size, levels=tuple(Level(lv.stride, lv.anchors, *rule) for lv in LEVELS))

    (tables,), maps = run_both(model, "decoded")

    for index, table in enumerate(tables):
        expected = slow_decode([raw[index] for raw in maps], model.manifest)
        np.testing.assert_allclose(table, expected, rtol=1e-4, atol=1e-4)


@pytest.fixture(scope="module", params=["yolov7-tiny", "yolov7"])
def built_in(request):
    return optimise(fuse(small_model(architecture=request.param)))


@pytest.mark.parametrize("layout", ["heads", "decoded"])
def test_operators_are_standard_and_onnxsim_finds_nothing_to_remove(built_in, layout):
    import onnxsim

    proto = to_onnx(built_in.with_manifest(batch=BatchRange(1, 1, 4)), layout)

    tidied, _ = onnxsim.simplify(proto)

    assert [(entry.domain, entry.version) for entry in proto.opset_import] == [("", 19)]
    assert {node.domain for node in proto.graph.node} == {""}
    assert proto.ir_version <= 10  # what ONNX Runtime 1.22 reads
    ours, theirs = (Counter(node.op_type for node in p.graph.node) for p in (proto, tidied))
    assert ours == theirs
