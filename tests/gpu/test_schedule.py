"""The GPU schedule against the plain module: on the simulator, and on a real device."""

import ctypes

import numpy as np
import pytest
import torch
from numba import cuda as simulator

from tests.support import small_model
from yoloship.model import ops
from yoloship.model.builder import GraphBuilder
from yoloship.model.fuse import fuse
from yoloship.model.gpu_schedule import Schedule
from yoloship.model.graph import INPUT
from yoloship.model.initialise import fill_missing_weights
from yoloship.model.network import Network
from yoloship.model.rewrite import optimise
from yoloship.runtime.gpu.interface import DeviceArray
from yoloship.runtime.manifest import Canvas, Level
from yoloship.runtime.probe import relative_error


class HostLauncher:
    """Runs a kernel at once on the simulator, over CPU tensors' own memory."""

    max_threads, max_blocks = 2, 1

    class Memory:
        def __init__(self, array):
            raw = (ctypes.c_uint8 * array.nbytes).from_address(array.address)
            self.items = np.frombuffer(raw, array.dtype)

        def __getitem__(self, index):
            return self.items[index]

        def __setitem__(self, index, value):
            self.items[index] = value

    def launch(self, kernel, grid, threads, *args):
        wrapped = [self.Memory(arg) if isinstance(arg, DeviceArray) else arg for arg in args]
        simulator.jit(kernel)[grid, threads](*wrapped)


def awkward_model():
    """Groups, a slice, an unfusable activation, and results that feed two concats or one twice."""
    net = GraphBuilder()

    def conv(name, x, channels, activation, **geometry):
        x = net.add(name, ops.Conv(channels, bias=True, **geometry), x)
        return net.add(f"{name}.act", activation, x) if activation else x

    stem = conv("stem", INPUT, 6, ops.SILU, kernel=8, stride=8)
    left, right = conv("left", stem, 3, ops.Activation("mish")), conv("right", stem, 5, None)
    deep = conv("deep", stem, 6, ops.Activation("relu"), kernel=3, padding=1, groups=6)
    half = conv("half", net.add("cut", ops.Slice(2, 6), deep), 6, ops.LEAKY)
    first = net.add(
        "first", ops.Concat(), right, left, right, net.add("sum", ops.Add(), half, stem)
    )
    head = conv("head", net.add("second", ops.Concat(), first, deep, right), 7, None)
    model = net.build(
        [(head, Level(8, ((9, 9),)))], canvas=Canvas(32, 32), architecture="test", names=("a", "b")
    )
    return fill_missing_weights(model)


MODELS = {"tiny": lambda: fuse(small_model("32x32")), "awkward": awkward_model}


@pytest.mark.parametrize("name", MODELS)
def test_the_schedule_gives_the_modules_maps(rig, name):
    model = MODELS[name]()
    images = torch.rand(3 if rig.real or name == "awkward" else 1, 3, 32, 32)
    expected = Network(model).requires_grad_(False)(images)

    if rig.real:
        with (
            rig.cuda.current(),
            torch.cuda.stream(torch.cuda.ExternalStream(rig.cuda.stream)),
            torch.backends.cudnn.flags(enabled=True, allow_tf32=False),
        ):
            schedule = Schedule(optimise(model), rig.cuda, torch.device("cuda"), torch.float32)
            found = [raw.cpu() for raw in schedule(images.cuda())]
    else:
        found = Schedule(optimise(model), HostLauncher(), torch.device("cpu"), torch.float32)(
            images
        )

    for ours, theirs in zip(found, expected, strict=True):
        assert relative_error(ours.numpy(), theirs.numpy()) < 1e-4
