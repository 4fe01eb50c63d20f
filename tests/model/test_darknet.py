import struct

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from msgspec.structs import replace

from tests.model.samples import CFG, CFG_VALUES, FIRST_LAYER_VALUES, write_darknet_files, write_text
from yoloship.artefact.manifest import Canvas, Level
from yoloship.artefact.options import NO_OPTIONS, ModelOptions
from yoloship.errors import ModelError
from yoloship.model.architectures import build_model
from yoloship.model.checkpoint import save_checkpoint
from yoloship.model.importers.darknet_writer import write_darknet
from yoloship.model.load import has_weights, load_for_training, load_model
from yoloship.model.network import Network
from yoloship.model.passes.fuse import fuse


def test_the_manifest_follows_the_cfg_with_the_finest_level_first(tmp_path):
    manifest = load_model(write_darknet_files(tmp_path)).manifest

    assert manifest.levels == (
        Level(2, ((4, 5), (6, 7)), 1.1, "exp"),
        Level(4, ((20, 21), (30.5, 31)), 1.0, "exp"),
    )
    assert (manifest.canvas, manifest.resize, manifest.eval_iou) == (Canvas(64, 32), "stretch", 0.6)


def test_letter_box_selects_darknets_grey_padding(tmp_path):
    cfg = write_text(tmp_path / "a.CFG", CFG.replace("[net]", "[net]\nletter_box=1"))

    manifest = load_model(cfg).manifest

    assert (manifest.resize, manifest.pad_value, has_weights(cfg)) == ("letterbox", 128, False)


@pytest.mark.parametrize(
    ("clean", "typed"),
    [
        ("\n", " \t\r\n\r\n"),
        ("[net]", "\ufeff# réseau\n  ; more\n[ network ]"),
        ("[convolutional]", "[conv]"),
        ("[maxpool]\nsize=2", "[max]\nsize="),
        ("filters=8", "filters = 8.9 # note\nfilters=99\nmomentum=.9\nxnor=0"),
        ("stride=2\npad=1", "stride_x=2\nstride_y=2\npadding=1"),
        ("batch_normalize=1", "cbn=1"),
        ("layers=-3", "layers=1"),
        ("30.5,31", "30.5,31,"),
    ],
)
def test_a_cfg_as_people_type_it_gives_the_same_model(tmp_path, clean, typed):
    expected = load_model(write_darknet_files(tmp_path))

    found = load_model(write_darknet_files(tmp_path, CFG.replace(clean, typed)))

    assert (found.sha256(), found.manifest) == (expected.sha256(), expected.manifest)


def padded_pool(x, kernel, stride, before, after):
    return F.max_pool2d(F.pad(x, (before, after) * 2, value=-torch.inf), kernel, stride)


def activated(name):
    return f"[shortcut]\nfrom=-1\nactivation={name}"


# A section that follows three convolutions of 8, 4 and 6 channels, and what it must compute.
SECTIONS = {
    "[shortcut]\nfrom=0": lambda a, b, c: c + a[:, :6],
    "[shortcut]\nfrom=-2": lambda a, b, c: c + F.pad(b, (0, 0, 0, 0, 0, 2)),
    "[shortcut]\nfrom=1,0": lambda a, b, c: c + F.pad(b, (0, 0, 0, 0, 0, 2)) + a[:, :6],
    "[route]\nlayers=-1,0\ngroups=2\ngroup_id=1": lambda a, b, c: torch.cat(
        [c[:, 3:], a[:, 4:]], 1
    ),
    "[maxpool]\nsize=2\nstride=1": lambda a, b, c: padded_pool(c, 2, 1, 0, 1),
    "[maxpool]\nsize=4\nstride=2\npadding=2": lambda a, b, c: padded_pool(c, 4, 2, 1, 1),
    "[dropout]\nprobability=.5": lambda a, b, c: c,
    activated("relie"): lambda a, b, c: torch.maximum(2 * c, 0.02 * c),
    activated("mish"): lambda a, b, c: 2 * c * torch.tanh(F.softplus(2 * c)),
    activated("swish"): lambda a, b, c: 2 * c * torch.sigmoid(2 * c),
    activated("hardtan"): lambda a, b, c: (2 * c).clamp(-1, 1),
}


@pytest.mark.parametrize("section", SECTIONS)
def test_sections_compute_what_darknet_defines(tmp_path, section):
    convs = "".join(f"[conv]\nfilters={count}\nactivation=linear\n" for count in (8, 4, 6))
    head = "[conv]\nfilters=6\nactivation=linear\n[yolo]\nclasses=1\nanchors=3,4"
    text = f"[net]\nwidth=8\nheight=8\nchannels=3\n{convs}{section}\n{head}"
    model = load_model(write_text(tmp_path / "net.cfg", text))
    images = 20 * torch.randn(1, 3, 8, 8, generator=torch.Generator().manual_seed(0))

    values = dict(Network(model).trace(images))

    expected = SECTIONS[section](*(values[f"model.{index}.conv"] for index in range(3)))
    torch.testing.assert_close(values[model.graph.nodes[-1].inputs[0]], expected)


def test_dilation_multiplies_the_padding(tmp_path):
    model = load_model(write_darknet_files(tmp_path, CFG.replace("pad=1", "pad=1\ndilation=3")))

    assert (model.graph.nodes[0].op.padding, model.graph.nodes[0].op.dilation) == (3, 3)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("channels=3", "channels=1", ":4: channels=1"),
        ("width=64", "width=63", r":1: \[net\].*multiples of 4"),
        ("[net]", "[conv]", r":1: .*must be \[net\]"),
        ("[maxpool]", "[reorg]", r":14: \[reorg\]: this section is not supported"),
        ("[maxpool]", "[Maxpool]", r":14: \[Maxpool\]"),
        ("[maxpool]", "[maxpool] # half", ":14: a section's line"),
        ("[maxpool]", "[maxpool]\nmaxpool_depth=1", ":15: maxpool_depth=1"),
        ("[maxpool]", "[shortcut]\nfrom=0\nweights_type=per_feature", ":16: weights_type"),
        ("[maxpool]", "[shortcut]\nfrom=0\nalpha=.5", ":16: alpha"),
        ("[yolo]", "[region]", r":22: \[region\]"),
        ("[yolo]", "[yolo]\nnew_coords=1", ":20: activation=linear.*needs activation=logistic"),
        ("[upsample]", "[upsample]\nscale=2", ":32: scale=2"),
        ("[upsample]", "[upsample]\nstride=-2", ":32: stride=-2"),
        ("[upsample]", "[upsample]\n[shortcut]\nfrom=1", r":32: \[shortcut\].*different shapes"),
        ("pad=1", "antialiasing=1", ":11: antialiasing=1"),
        ("pad=1", "share_index=0", ":11: share_index=0"),
        ("pad=1", "dontload=1", ":11: dontload=1"),
        ("pad=1", "stride_x=1", ":11: stride_x=1"),
        ("pad=1", "dilation=2", ":11: dilation=2"),
        ("pad=1", "Pad=1", ":11: Pad=1: Darknet ignores this spelling"),
        ("pad=1", "groups=2", ":6: .*groups do not divide"),
        ("filters=8", "filters=many", ":8: filters=many"),
        ("filters=8", "filters=999999", ":6: .*over the limit"),
        ("leaky", "silu", ":12: activation=silu"),
        ("leaky", "leaky # note", ":12: activation=leaky#note"),
        ("layers=-3", "layers=-1", r":29: layers=-1.*output of a \[yolo\]"),
        ("layers=-3", "layers=7", ":29: layers=7.*not an earlier layer"),
        ("mask=2,3", "mask=3,4", ":23: mask=3,4.*only 4 anchors"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name_and_line(tmp_path, old, new, message):
    with pytest.raises(ModelError, match=f"net.cfg{message}"):
        load_model(write_darknet_files(tmp_path, CFG.replace(old, new, 1)))


def test_filters_that_disagree_with_classes_give_line_found_and_expected(tmp_path):
    weights = write_darknet_files(tmp_path, CFG.replace("classes=2", "classes=3"))

    with pytest.raises(ModelError, match=r"net.cfg:19: filters=14: .*classes=3. Set filters=16"):
        load_model(weights)


@pytest.mark.parametrize(
    ("values", "message"),
    [
        (CFG_VALUES - 1, r"2,016 bytes, but .*net.cfg needs 2,020.*inside .* line 34"),
        (CFG_VALUES + 1, r"2,024 bytes, but .*net.cfg needs 2,020.*bytes to spare"),
        (0, "inside .* line 6"),
        (FIRST_LAYER_VALUES, "end before model.2.conv.*can only start a training"),
    ],
)
def test_weights_of_the_wrong_length_are_refused(tmp_path, values, message):
    with pytest.raises(ModelError, match=f"net.weights: .*{message}"):
        load_model(write_darknet_files(tmp_path, values=values))


@pytest.mark.parametrize(
    ("content", "message"),
    [(b"<!DOCTYPE html>", "not Darknet weights"), (b"version https://git-lfs...", "Git LFS")],
)
def test_a_failed_download_is_told_from_weights(tmp_path, content, message):
    (weights := write_darknet_files(tmp_path)).write_bytes(content)

    with pytest.raises(ModelError, match=message):
        load_model(weights)


def test_the_cfg_and_names_are_found_beside_weights_as_darknet_names_them(tmp_path):
    weights = write_darknet_files(tmp_path).rename(tmp_path / "net_10000.weights")
    write_text(tmp_path / "other.cfg", "[net]")
    write_text(tmp_path / "obj.names", "cat\ndog\n")
    write_text(tmp_path / "voc.names", "a\nb\nc\n")
    assert load_model(weights).manifest.names == ("cat", "dog")

    with pytest.raises(ModelError, match="Name it with --cfg"):
        load_model(weights.rename(tmp_path / "third.weights"))


@pytest.mark.parametrize(
    "header", [struct.pack("<iiiQ", 0, 2, 0, 7), struct.pack("<4i", 0, 1, 0, 7)]
)
def test_a_round_trip_through_a_checkpoint_gives_the_same_bytes(tmp_path, header):
    weights = write_darknet_files(tmp_path, header=header)
    save_checkpoint(load_model(weights), tmp_path / "ours.safetensors")

    write_darknet(load_model(tmp_path / "ours.safetensors"), tmp_path / "out/back.weights")

    assert (tmp_path / "out/back.weights").read_bytes() == weights.read_bytes()
    assert (tmp_path / "out/back.cfg").read_text() == CFG


def test_trained_weights_come_back_byte_for_byte(shared, tmp_path):
    weights = shared / "data/darknet_yolo_fastest/yolo-fastest-1.1-xl.weights"

    write_darknet(load_model(weights), tmp_path / "back.weights")

    assert (tmp_path / "back.weights").read_bytes() == weights.read_bytes()


def test_a_fine_tuned_model_is_written_with_its_new_classes_anchors_and_size(tmp_path):
    source = write_darknet_files(
        tmp_path, CFG.replace("mask=0,1\n", "").replace("4\nscale", "2\nscale")
    )
    model, _ = load_for_training(source, ModelOptions(size="96x64"), ["kö"], 1.0, 0)
    levels = [replace(v, anchors=((v.stride + 0.1, 2), (3, 9))) for v in model.manifest.levels]
    model = model.with_manifest(levels=tuple(levels))

    write_darknet(model, tmp_path / "out/net.weights")

    back = load_model(tmp_path / "out/net.weights", NO_OPTIONS)
    assert (back.sha256(), back.manifest) == (model.sha256(), model.manifest)
    assert back.manifest.score_rule == "product"  # Darknet multiplies even for one class


def test_only_an_unfused_darknet_model_is_written_as_darknet(tmp_path):
    fused = fuse(load_model(write_darknet_files(tmp_path)))

    with pytest.raises(ModelError, match="no longer those of its cfg"):
        write_darknet(fused, tmp_path / "out/a.weights")
    with pytest.raises(ModelError, match="not a Darknet model"):
        write_darknet(build_model("yolov7-tiny", width=0.1), tmp_path / "out/a.weights")
    assert not (tmp_path / "out").exists()


def test_weights_are_read_in_darknets_order(tmp_path):
    path = write_darknet_files(tmp_path)
    weights = load_model(path).weights

    order = ["bn.bias", "bn.weight", "bn.running_mean", "bn.running_var", "conv.weight"]
    found = np.concatenate([weights[f"model.0.{key}"].ravel() for key in order])
    np.testing.assert_array_equal(found, np.fromfile(path, "<f4", FIRST_LAYER_VALUES, offset=20))


@pytest.mark.parametrize(
    ("clean", "typed", "message"),
    [
        ("[maxpool]", "[MaxPool]", r":14: .*Write \[maxpool\]"),
        ("leaky", "Leaky", ":12: .*runs this as relu. Write 'leaky'"),
        ("leaky", "leaky # note", ":12: .*runs this as relu. Write 'leaky'"),
    ],
)
def test_a_spelling_that_darknet_would_misread_gets_the_right_one(tmp_path, clean, typed, message):
    with pytest.raises(ModelError, match=message):
        load_model(write_darknet_files(tmp_path, CFG.replace(clean, typed)))


def test_names_beside_the_weights_are_found_in_any_letter_case(tmp_path):
    write_text(tmp_path / "NET.NAMES", "cat\ndog")
    write_text(tmp_path / "other.names", "a\nb")

    assert load_model(write_darknet_files(tmp_path)).manifest.names == ("cat", "dog")


@pytest.mark.parametrize("text", ["1,2, 3,4, 5,6, 7,8\nfitted at 640", "[1,2, 3,4]\r\n[5,6, 7,8]"])
def test_anchors_are_on_the_first_line_or_on_a_line_a_level(tmp_path, text):
    options = ModelOptions(anchors=write_text(tmp_path / "anchors.txt", text))

    levels = load_model(write_text(tmp_path / "net.cfg", CFG), options).manifest.levels

    assert [level.anchors for level in levels] == [((1, 2), (3, 4)), ((5, 6), (7, 8))]
