"""Each graph pass against the model that it was given, in PyTorch."""

import numpy as np
import pytest

from tests.runtime.toy import toy_model
from tests.support import small_model
from yoloship.model import ops
from yoloship.model.backends.pytorch import TorchNetwork
from yoloship.model.passes.fuse import fuse
from yoloship.model.passes.rewrite import chain_pools, optimise
from yoloship.runtime.letterbox import as_floats
from yoloship.runtime.probe import probe_input, relative_error


def outputs(model):
    return TorchNetwork(model).run(as_floats(probe_input(model.manifest)))


def error_between(found, reference):
    return max(map(relative_error, outputs(found), outputs(reference)))


def operators(model, kind):
    return [node.op for node in model.graph.nodes if isinstance(node.op, kind)]


@pytest.mark.parametrize("architecture", ["yolov7-tiny", "yolov7", "yolov7x"])
def test_each_built_in_model_keeps_its_outputs_and_loses_its_training_layers(architecture):
    model = small_model("160x96", architecture=architecture)
    untouched = model.sha256()

    fused = optimise(fuse(model))

    variances = np.concatenate([v for k, v in model.weights.items() if k.endswith("running_var")])
    assert np.median(np.abs(variances - 1)) > 0.1
    assert all(raw.std(axis=(2, 3)).mean() > 0.01 for raw in outputs(model))  # it sees the picture
    assert error_between(fused, model) <= 1e-3
    assert operators(model, ops.Shift)
    assert not operators(fused, ops.BatchNorm | ops.Shift | ops.Scale | ops.Add)
    assert max(pool.kernel for pool in operators(fused, ops.MaxPool)) == 5
    assert model.sha256() == untouched
    assert optimise(fuse(fused)).sha256() == fused.sha256()


def repconv(groups=1, wide=None, narrow=None):
    def middle(net, x):
        convs = wide or ops.Conv(8, 3, 1, 1, groups), narrow or ops.Conv(8, groups=groups)
        sources = [net.add(f"branch{index}", conv, x) for index, conv in enumerate(convs)]
        norms = [net.add(f"{name}.norm", ops.BatchNorm(), name) for name in (*sources, x)]
        return net.add("sum", ops.Add(), *norms)

    return middle


def implicit(conv):
    def middle(net, x):
        shifted = net.add("shift", ops.Shift(), x)
        return net.add("scale", ops.Scale(), net.add("conv", conv, shifted))

    return middle


def conv_with_two_readers(net, x):
    shared = net.add("conv", ops.Conv(8), x)
    return net.add("both", ops.Concat(), net.add("norm", ops.BatchNorm(), shared), shared)


@pytest.mark.parametrize(
    ("middle", "left"),
    [
        pytest.param(repconv(), [], id="repconv"),
        pytest.param(repconv(groups=4), [], id="grouped_repconv"),
        pytest.param(
            repconv(narrow=ops.Conv(8, 3, 1, 2, dilation=2)),
            ["BatchNorm", "Add"],
            id="branches_of_two_dilations",
        ),
        pytest.param(implicit(ops.Conv(8)), [], id="implicit"),
        pytest.param(implicit(ops.Conv(8, groups=2, bias=True)), [], id="grouped_implicit"),
        pytest.param(implicit(ops.Conv(8, 3, 1, 1)), ["Shift"], id="shift_before_padding"),
        pytest.param(conv_with_two_readers, ["BatchNorm"], id="conv_with_two_readers"),
    ],
)
def test_fusion_folds_what_is_exact_and_leaves_the_rest(middle, left):
    model = toy_model(middle=middle)

    fused = fuse(model)

    foldable = operators(fused, ops.BatchNorm | ops.Shift | ops.Scale | ops.Add)
    assert [type(op).__name__ for op in foldable] == left
    assert error_between(fused, model) <= 1e-4


@pytest.mark.parametrize(
    ("kernels", "chained"),
    [((5, 9, 13), [5, 5, 5]), ((13, 9, 5), [13, 9, 5]), ((3, 3, 9), [3, 3, 7]), ((2, 5), [2, 5])],
    ids=str,
)
def test_chained_pools_give_exactly_the_same_maps(kernels, chained):
    def middle(net, x):
        pools = [ops.MaxPool(kernel, 1, (kernel - 1) // 2, kernel // 2) for kernel in kernels]
        pooled = [net.add(f"pool{index}", pool, x) for index, pool in enumerate(pools)]
        return net.add("spp", ops.Concat(), *pooled)

    model = toy_model("160x96", middle=middle)

    rewritten = chain_pools(model)

    assert [pool.kernel for pool in operators(rewritten, ops.MaxPool)] == chained
    assert error_between(rewritten, model) == 0
