"""A network whose values outgrow FP16 still exports, and parity still fails a wrong file."""

from dataclasses import replace

import numpy as np
import onnx
import pytest
from onnx import TensorProto, numpy_helper

from tests.runtime import toy
from tests.runtime.toy import toy_model, write_checkpoint
from tests.support import manifest_of, random_maps
from yoloship.artefact.onnx_graph import OnnxView
from yoloship.artefact.onnx_session import open_session
from yoloship.artefact.options import NO_OPTIONS
from yoloship.artefact.reader import open_onnx
from yoloship.export import api, export, parity
from yoloship.export.onnx.half import FP16_MAX, convert_to_half
from yoloship.export.onnx.overflow import measure_peaks
from yoloship.export.onnx.writer import to_onnx
from yoloship.export.quantise.qdq import dequantised
from yoloship.export.source import open_source
from yoloship.export.verify.compare import Outputs, measure
from yoloship.export.verify.divergence import OTHER_WEIGHTS
from yoloship.export.verify.stages import FP32_LIMIT, Reference, probe_of
from yoloship.model import ops
from yoloship.model.passes.fuse import fuse
from yoloship.runtime.images import load_image
from yoloship.runtime.letterbox import as_floats, letterbox
from yoloship.workflows.evaluate import evaluate

LAX = 0.95  # seeded weights have no accuracy to keep


def loud_model(gain=1e5, activation=ops.LEAKY):
    """Three layers raise the values by `gain`, one works on them, and two lower them again."""
    factors = dict.fromkeys(("up0", "up1", "loud"), gain ** (1 / 3))
    factors |= {"level": 1, "quiet0": gain**-0.5, "quiet1": gain**-0.5}

    def middle(net, x):
        for name in factors:
            x = net.add(name, ops.Conv(24, bias=True), x)
            x = net.add(f"{name}.act", activation, x)
        return net.add("after", ops.Conv(8, bias=True), x)

    model = toy_model(middle=middle)
    for name, factor in factors.items():
        model = toy.with_weight(model, f"{name}.weight", lambda w, by=factor: 0.7 * w * by)
    return model


@pytest.fixture
def photos(tmp_path):
    for variant in range(2, 32):
        toy.write_picture(tmp_path / f"photos/{variant}.png", toy.picture(variant))
    return tmp_path / "photos"


def types_in(path):
    graph = onnx.shape_inference.infer_shapes(onnx.load(path), strict_mode=True).graph
    return {value.name: value.type.tensor_type.elem_type for value in graph.value_info}


def largest_in_fp16(path, folder):
    """Of all that a file holds in FP16, on every picture under a folder."""
    model, types = open_onnx(path), types_in(path)
    images = [load_image(each) for each in folder.rglob("*") if each.suffix in (".jpg", ".png")]
    plain = model._replace(proto=dequantised(model.proto))
    peaks = measure_peaks(plain, letterbox(images, model.manifest)[0])
    narrow = {name.removesuffix("/fp16") for name in types if types[name] == TensorProto.FLOAT16}
    return max(peak for name, peak in peaks.items() if name in narrow)


def change_tensor(path, name, change):
    proto = onnx.load(path)
    tensor = OnnxView(proto).constants[name]
    values = numpy_helper.to_array(tensor)
    tensor.CopyFrom(numpy_helper.from_array(change(values).astype(values.dtype), name))
    onnx.save(proto, changed := path.with_name("changed.onnx"))
    return changed


@pytest.mark.parametrize("layout", ["heads", "nms"])
@pytest.mark.parametrize("kind", ["leaky_relu", "silu", "mish", "elu"])
def test_only_the_layers_at_values_past_fp16_stay_in_fp32(tmp_path, photos, kind, layout):
    source = write_checkpoint(tmp_path, loud_model(activation=ops.Activation(kind, 0.1)))

    exported = export(source, precision="fp16", layout=layout)

    types = types_in(exported.path)
    assert exported.parity.passed
    assert {types[name] for name in ("loud", "loud.act", "level", "quiet0")} == {TensorProto.FLOAT}
    assert {types[name] for name in ("up0", "after")} == {TensorProto.FLOAT16}
    assert largest_in_fp16(exported.path, photos) < FP16_MAX
    assert parity(source, exported.path, data=photos).passed


def test_the_file_gives_the_sources_values_when_every_layer_really_rounds(tmp_path):
    model = fuse(loud_model())
    path = export(write_checkpoint(tmp_path, model), precision="fp16").path
    convert_to_half(naive := to_onnx(model))
    feed = {"images": as_floats(letterbox([toy.picture(5)], model.manifest)[0])}

    def run(proto):
        inner = [name for node in proto.graph.node for name in node.output]
        del proto.graph.output[:]  # as outputs, they are stored in their declared type
        proto.graph.output.extend(onnx.ValueInfoProto(name=name) for name in inner)
        return dict(zip(inner, open_session(proto, "", literal=True).run(None, feed), strict=True))

    found = run(onnx.load(path))

    assert not np.isfinite(run(naive)["loud"]).all()
    assert all(np.isfinite(value).all() for value in found.values())
    np.testing.assert_allclose(found["head0"], run(to_onnx(model))["head0"], rtol=0.02, atol=0.2)


def test_a_weight_past_fp16_keeps_its_layer_in_fp32(tmp_path):
    model = toy.with_weight(toy_model(), "head1.bias", lambda bias: bias - 1e5)

    exported = export(write_checkpoint(tmp_path, model), precision="fp16")

    stored = OnnxView(onnx.load(exported.path))
    assert exported.parity.passed
    assert [stored.array(f"head{n}.bias").dtype for n in (0, 1)] == [np.float16, np.float32]


@pytest.mark.parametrize(
    "model",
    [toy_model(), loud_model(100), loud_model(100, ops.Activation("gelu_tanh"))],
    ids=["plain", "large_but_in_range", "overflow_inside_gelu_is_harmless"],
)
def test_a_model_in_range_keeps_its_bytes(tmp_path, monkeypatch, model):
    source = write_checkpoint(tmp_path, model)
    content = export(source, precision="fp16").path.read_bytes()

    monkeypatch.setattr(api, "mark_overflow", lambda *_: None)

    assert export(source, precision="fp16").path.read_bytes() == content


@pytest.mark.parametrize("against", ["weights", "fp32", "fp16"])
def test_parity_fails_a_file_that_would_overflow_on_a_gpu(tmp_path, against):
    source = write_checkpoint(tmp_path, model := fuse(loud_model()))
    good = export(source, precision="fp16").path
    convert_to_half(proto := to_onnx(model))
    del proto.metadata_props[:]
    proto.metadata_props.extend(onnx.load(good).metadata_props)  # it claims the same care
    onnx.save(proto, tmp_path / "naive.onnx")
    source = {"weights": source, "fp32": export(source).path, "fp16": good}[against]

    stage = parity(source, tmp_path / "naive.onnx").stages[-1]

    assert (stage.status, stage.first_divergent_layer) == ("failed", "loud")
    assert "overflow FP16" in stage.reason


def test_parity_fails_a_wrong_operator_among_the_fp32_layers(tmp_path):
    source = write_checkpoint(tmp_path, loud_model())
    proto = onnx.load(path := export(source, precision="fp16").path)
    OnnxView(proto).producer["loud.act"].attribute[0].f = 0.2
    onnx.save(proto, path)

    stage = parity(source, path).stages[-1]

    assert (stage.status, stage.first_divergent_layer) == ("failed", "loud.act")


def test_an_export_with_no_pictures_follows_what_an_earlier_one_measured(tmp_path):
    def middle(net, x):
        glare = net.add("glare.act", ops.Activation("relu"), net.add("glare", conv, "images"))
        return net.add(
            "sum", ops.Add(), x, net.add("quiet", ops.Conv(8), net.add("loud", ops.Conv(8), glare))
        )

    conv = ops.Conv(8, 8, 8, bias=True)
    model = toy_model(middle=middle)
    constants = {"glare.weight": 1, "glare.bias": -188, "loud.weight": 6e3, "quiet.weight": 1e-6}
    for key, value in constants.items():  # only pure white gets through
        model = toy.with_weight(model, key, lambda old, value=value: np.full_like(old, value))
    source = write_checkpoint(tmp_path, model)
    toy.write_picture(tmp_path / "snow/white.png", np.full((32, 64, 3), 255, np.uint8))

    blind = export(source, precision="fp16", out=tmp_path / "blind.onnx").path
    first = export(source, precision="fp16", data=tmp_path / "snow").path
    again = export(first, batch=2, out=tmp_path / "again.onnx").path

    verdicts = [
        parity(source, path, data=tmp_path / "snow").passed for path in (blind, first, again)
    ]
    assert verdicts == [False, True, True]


@pytest.mark.parametrize(
    ("precision", "gain"), [("int8", 1e5), ("int8", 1e8), ("fp8", 1e5)], ids=str
)
def test_a_quantised_engine_holds_nothing_too_large_in_fp16(tmp_path, photos, precision, gain):
    source = write_checkpoint(tmp_path, loud_model(gain))

    exported = export(source, "trt", precision=precision, data=photos, max_loss=LAX)

    assert not exported.parity.failed
    assert largest_in_fp16(f"{exported.path}.onnx", photos) < FP16_MAX


@pytest.fixture
def loud_int8(tmp_path, photos):
    source = write_checkpoint(tmp_path, loud_model())
    return source, export(source, precision="int8", data=photos, max_loss=LAX).path


def test_a_bias_on_a_coarse_grid_passes_also_when_placed_anew(loud_int8):
    source, path = loud_int8

    engine = export(path, "trt").path

    assert OnnxView(onnx.load(path)).array("level/bias/scale").min() > 1  # no bias is that large
    assert parity(source, path).passed
    assert not parity(source, engine).failed


@pytest.mark.parametrize("layer", ["level", "up0"], ids=["coarse_grid", "fine_grid"])
def test_a_bias_that_is_two_codes_out_fails(loud_int8, layer):
    source, path = loud_int8

    stage = parity(source, change_tensor(path, f"{layer}/bias/codes", lambda c: c + 2)).stages[-1]

    assert (stage.first_divergent_layer, stage.reason) == (layer, OTHER_WEIGHTS)


def test_a_file_cannot_excuse_a_lost_bias_with_a_coarse_scale_of_its_own(loud_int8):
    source, path = loud_int8
    coarse = change_tensor(path, "up0/bias/scale", lambda scale: scale + 100)

    stage = parity(source, change_tensor(coarse, "up0/bias/codes", np.zeros_like)).stages[-1]

    assert (stage.first_divergent_layer, stage.reason) == ("up0", OTHER_WEIGHTS)


def test_weights_that_give_way_to_the_bias_after_a_dead_layer_pass(tmp_path, photos):
    def middle(net, x):
        dead = net.add(
            "dead.act", ops.Activation("relu"), net.add("dead", ops.Conv(8, bias=True), x)
        )
        return net.add("both", ops.Concat(), x, net.add("reader", ops.Conv(8, bias=True), dead))

    model = toy_model(middle=middle)
    model = replace(model, weights=model.weights | {"dead.bias": np.full(8, -100, np.float32)})

    exported = export(
        write_checkpoint(tmp_path, model), precision="int8", data=photos, max_loss=LAX
    )

    assert exported.parity.passed


@pytest.mark.parametrize(("channel", "within"), [(0, True), (1, False)], ids=["loud", "ordinary"])
def test_an_error_near_zero_is_judged_by_the_reach_of_its_own_channel(channel, within):
    manifest = manifest_of()
    expected = [raw[0] for raw in random_maps(manifest)]
    expected[0][:2, 0, 0], expected[0][0, 1, 1] = 0, 60_000
    found = [raw.copy() for raw in expected]
    found[0][channel, 0, 0] = 2 * np.spacing(np.float32(60_000))

    errors = measure(Outputs(manifest, [found]), Outputs(manifest, [expected]))

    assert (errors.raw <= FP32_LIMIT) == within


def test_a_probe_passes_over_values_near_zero_in_a_loud_channel(tmp_path):
    def amplify_one_channel(weights):
        return weights * np.where(np.arange(len(weights)) == 0, 1e4, 1)[:, None, None, None]

    model = toy.with_weight(toy_model(), "head0.weight", amplify_one_channel)
    reference = Reference.of(open_source(write_checkpoint(tmp_path, model), NO_OPTIONS), [])
    file = open_onnx(toy.write_onnx(tmp_path, model))
    whole = probe_of(reference, file)
    chosen = min(whole.positions)
    raw = reference.outputs.images[0][0]
    assert chosen < raw[0].size  # it lies in that channel
    model = toy.with_weight(model, "head0.bias", lambda b: b - raw.flat[chosen] * (b == b[0]))

    reference = Reference.of(open_source(write_checkpoint(tmp_path, model), NO_OPTIONS), [])

    assert set(whole.positions) - set(probe_of(reference, file).positions) == {chosen}


@pytest.fixture
def chess(shared):
    return shared / "cases/pruned-chess.safetensors", shared / "data/chess_yolo"


@pytest.mark.parametrize("with_data", [False, True], ids=["built_in_pictures", "its_own_data"])
def test_the_pruned_chess_model_ships_in_fp16_and_as_an_engine(chess, tmp_path, with_data):
    source, data = chess

    engine = export(source, "trt", data=data if with_data else None, out=tmp_path)

    half = engine.path.with_suffix(".engine.onnx")
    assert (engine.manifest.precision, engine.parity.failed) == ("fp16", False)
    assert parity(source, half, data=None if with_data else data).passed
    assert largest_in_fp16(half, data) < FP16_MAX
    assert evaluate(half, data).ap == pytest.approx(0.782, abs=0.005)


def test_the_pruned_chess_model_ships_in_int8_and_as_an_int8_engine(chess, tmp_path):
    source, data = chess

    int8 = export(source, precision="int8", data=data, out=tmp_path)
    engine = export(int8.path, "trt")

    assert int8.parity.passed
    assert parity(source, int8.path).passed
    assert not parity(source, engine.path, data=data).failed
    assert largest_in_fp16(f"{engine.path}.onnx", data) < FP16_MAX
