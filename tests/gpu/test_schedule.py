"""The Triton schedule against the plain module: on Triton's interpreter, and on a real device."""

import itertools
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from tests.gpu.double import NetworkOnDouble, StrictCuda
from tests.runtime.toy import toy_model, write_checkpoint
from tests.support import small_model
from yoloship.artefact.manifest import Canvas, Level
from yoloship.export import parity
from yoloship.model import ops
from yoloship.model.backends.pytorch import TorchNetwork
from yoloship.model.backends.tensor_cores.tiles import Chip, Product, choose_tile
from yoloship.model.builder import GraphBuilder
from yoloship.model.graph import INPUT
from yoloship.model.initialise import fill_missing_weights
from yoloship.model.network import Network
from yoloship.model.passes.fuse import fuse
from yoloship.model.passes.rewrite import optimise
from yoloship.runtime import devices
from yoloship.runtime.probe import relative_error

pytest.importorskip("triton")
CHIP = Chip(4, 96 << 10)
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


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


MODELS = {"tiny": lambda: fuse(small_model("64x32")), "awkward": awkward_model}


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", MODELS)
@torch.no_grad()
def test_the_schedule_is_as_near_the_fp32_module_as_the_fp16_module_is(name, device):
    from yoloship.model.backends.tensor_cores.schedule import Schedule

    model = MODELS[name]()
    images = torch.rand(3, *model.manifest.input_shape, generator=torch.Generator().manual_seed(0))
    expected, rounded = Network(model)(images), Network(model).half()(images.half())
    found = [torch.full_like(raw, torch.nan, device=device).contiguous() for raw in rounded]

    schedule = Schedule(optimise(model), torch.device(device), CHIP)
    schedule(images.to(device, torch.float16), found)

    for *halves, exact in zip(found, rounded, expected, strict=True):
        ours, theirs = (relative_error(raw.float().cpu().numpy(), exact.numpy()) for raw in halves)
        assert ours <= 2 * theirs


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("channels", [16, 64, 20])
@pytest.mark.parametrize(
    "geometry", [(1, 1, 0, 1), (3, 1, 1, 1), (3, 2, 1, 1), (3, 1, 2, 2), (1, 2, 0, 1)], ids=str
)
def test_a_convolution_between_slices_is_pytorchs_and_writes_nothing_else(
    geometry, channels, device
):
    from yoloship.model.backends.tensor_cores.launches import Convolution

    torch.manual_seed(0)
    kernel, stride, padding, dilation = geometry
    op = ops.Conv(40, kernel, stride, padding, 1, dilation, bias=True)
    weight, bias = torch.randn(40, channels, kernel, kernel).half().float() / 8, torch.randn(40)
    source = torch.randn(2, 7, 9, channels + 32).half().to(device).permute(0, 3, 1, 2)[:, 16:-16]
    raw = torch.nn.functional.conv2d(source.float().cpu(), weight, bias, stride, padding, dilation)
    whole = torch.zeros(2, *raw.shape[2:], 64).half().to(device).permute(0, 3, 1, 2)
    target = whole[:, 16:56]

    packed = Convolution.packed(op, ops.SILU, [weight.numpy()], [bias.numpy()], whole.device)
    packed.launch(source, target, choose_tile(packed.product(source, target), CHIP))

    torch.testing.assert_close(
        target.cpu(), torch.nn.functional.silu(raw).half(), rtol=2e-3, atol=1e-4
    )
    assert not whole[:, :16].any()
    assert not whole[:, 56:].any()


@pytest.mark.parametrize("shared_bytes", [99 << 10, 163 << 10, 227 << 10])
def test_every_tile_fits_the_chips_shared_memory(shared_bytes):
    sizes = itertools.product((1, 400, 10**4, 10**7), (3, 32, 64, 2048), (8, 64, 1024), (1, 3))
    for pixels, channels, out_channels, kernel in sizes:
        size = Product(1, pixels, channels, out_channels, kernel, gathered=False)
        tile = choose_tile(size, Chip(100, shared_bytes))
        assert 2 * tile.stages * tile.depth * (tile.pixels + tile.channels) <= shared_bytes


@pytest.mark.parametrize("wrong", [False, True], ids=["true", "wrong"])
def test_parity_on_a_gpu_covers_the_schedule(tmp_path, monkeypatch, wrong):
    from yoloship.model.backends.tensor_cores.schedule import Schedule

    def on_the_double(model, cuda):
        if model.manifest.precision == "fp32":
            return NetworkOnDouble(cuda, TorchNetwork(model, batch=model.manifest.batch))
        schedule = Schedule(model, torch.device("cpu"), CHIP)

        def run(batch):
            shapes = model.manifest.output_shapes
            maps = [torch.empty(len(batch), *shape, dtype=torch.half) for shape in shapes]
            schedule(torch.from_numpy(batch).half(), maps)
            return [raw.numpy() * (1.05 if wrong else 1) for raw in maps]

        return NetworkOnDouble(cuda, SimpleNamespace(manifest=model.manifest, run=run), np.float16)

    monkeypatch.setattr(devices, "gpus", lambda: (devices.Gpu(0, "H100", (9, 0)),))
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr("yoloship.runtime.gpu.driver.DriverCuda", lambda gpu: StrictCuda())
    monkeypatch.setattr("yoloship.model.backends.pytorch_gpu.TorchDeviceNetwork", on_the_double)

    report = parity(
        write_checkpoint(tmp_path, toy_model("32x16")), backend="pytorch", device="cuda"
    )

    assert [(stage.backends, stage.status) for stage in report.stages] == [
        (("double (cuda:0, fp32)",), "passed"),
        (("double (cuda:0, fp16)",), "failed" if wrong else "passed"),
    ]


@pytest.mark.gpu
def test_parity_on_a_real_gpu_runs_the_triton_convolution(tmp_path):
    report = parity(write_checkpoint(tmp_path, small_model()), backend="pytorch", device="cuda")

    assert report.passed, report
    assert report.stages[-1].backends == ("pytorch+triton (cuda:0, fp16)",)
