"""Small float networks, and what ONNX Runtime makes of their quantised forms."""

import functools
from collections import Counter

import onnx
import onnxruntime

from benchmarks.seeded import lively
from tests.support import small_model
from yoloship.export.onnx.writer import to_onnx
from yoloship.export.quantise.plan import float_network
from yoloship.model.load import load_model
from yoloship.model.passes.fuse import fuse
from yoloship.model.passes.rewrite import optimise


def conv(filters, size=1, activation="leaky", stride=1, groups=1):
    return (
        f"[convolutional]\nbatch_normalize=1\nfilters={filters}\nsize={size}\nstride={stride}\n"
        f"pad=1\ngroups={groups}\nactivation={activation}\n"
    )


# Residual sums, a depthwise layer, ReLU and half of a route, as Darknet's small models have.
RESIDUAL_CFG = "".join(
    [
        "[net]\nwidth=64\nheight=64\nchannels=3\n",
        conv(32, 3, "relu", stride=2),
        *[conv(32) + conv(32, 3, groups=32) + conv(32, 1, "linear") + "[shortcut]\nfrom=-4\n"] * 2,
        conv(64, 3, stride=2),
        "[route]\nlayers=-1\ngroups=2\ngroup_id=1\n",
        conv(32, 3, stride=2),
        "[convolutional]\nfilters=7\nsize=1\nactivation=linear\n",
        "[yolo]\nmask=0\nanchors=12,12\nclasses=2\nnum=1\n",
    ]
)


@functools.cache
def network_of(architecture, folder):
    if architecture == "residual":
        (cfg := folder / "residual.cfg").write_text(RESIDUAL_CFG)
        model = lively(load_model(cfg))
    else:
        model = small_model("64", architecture=architecture)
    return float_network(to_onnx(optimise(fuse(model))), model.manifest), model.manifest


def kernels(proto, folder):
    """The operators that a default session on this CPU runs, counted."""
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3
    options.optimized_model_filepath = str(folder / "optimised.onnx")
    onnxruntime.InferenceSession(proto.SerializeToString(), options, ["CPUExecutionProvider"])
    return Counter(node.op_type for node in onnx.load(folder / "optimised.onnx").graph.node)
