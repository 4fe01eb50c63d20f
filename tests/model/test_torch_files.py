import logging
import os
import pickle
import struct
import subprocess
import sys
import zipfile

import numpy as np
import pytest
import torch

from tests.model.samples import YAML, lively, run, save_state_dict, write_text
from yoloship.artefact.options import NO_OPTIONS, ModelOptions
from yoloship.errors import ModelError
from yoloship.model import ops
from yoloship.model.architectures import ARCHITECTURES, build_model
from yoloship.model.importers.torch_file import open_torch_file
from yoloship.model.load import load_for_training, load_model

FORMATS = pytest.mark.parametrize("zipped", [True, False], ids=["zip", "legacy"])
TINY = lively(build_model("yolov7-tiny", ["0", "1"], width=0.1))


def write_pickle(path, content):
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("archive/data.pkl", content)
    return path


def edit_pickle(source, target, old, new):
    with zipfile.ZipFile(source) as original, zipfile.ZipFile(target, "w") as edited:
        for name in original.namelist():
            content = original.read(name)
            assert old in content or not name.endswith(".pkl")
            edited.writestr(name, content.replace(old, new) if name.endswith(".pkl") else content)
    return target


@FORMATS
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
def test_tensors_read_as_torch_reads_them(tmp_path, zipped, dtype):
    whole = torch.randn(4, 5, 6, generator=torch.Generator().manual_seed(0)).to(dtype)
    views = [torch.nn.Parameter(whole), whole[1:, ::2].permute(2, 0, 1), whole[3, 2, 1]]
    torch.save([torch.arange(3), *views], tmp_path / "a.pt", _use_new_zipfile_serialization=zipped)

    with open_torch_file(tmp_path / "a.pt") as file:
        found = [file.tensor(value).read() for value in file.content[1:]]

    for values, view in zip(found, views, strict=True):
        np.testing.assert_array_equal(values, view.detach().float().numpy(), strict=True)


@pytest.mark.parametrize("name", [n for n in ARCHITECTURES if "silu" not in n and "bub" not in n])
def test_a_bare_state_dict_is_recognised_at_any_width(tmp_path, name):
    model = build_model(name, ["0", "1", "2"], width=0.1)

    found = load_model(save_state_dict(tmp_path / "bare.pt", model.weights))

    assert (found.sha256(), found.manifest) == (model.sha256(), model.manifest)


def test_a_deploy_state_dict_lacks_the_auxiliary_branch(tmp_path):
    weights = build_model("yolov7-w6", ["a"], width=0.1).weights
    deploy = {k: v for k, v in weights.items() if int(k.split(".")[1]) < 118}
    deploy |= {k.replace("122", "118"): v for k, v in weights.items() if "122.m." in k}

    model = load_model(save_state_dict(tmp_path / "bare.pt", deploy))

    assert (model.manifest.architecture, model.graph.aux_outputs) == ("yolov7-w6", ())
    assert (str(model.manifest.canvas), model.manifest.score_rule) == ("1280x1280", "objectness")


def test_a_fused_state_dicts_leftover_implicit_tensors_are_not_applied_again(tmp_path):
    fused = {k: v for k, v in TINY.weights.items() if ".bn." not in k}
    plain = {k: v for k, v in fused.items() if "implicit" not in k}

    first, second = (load_model(save_state_dict(tmp_path / "a.pt", w)) for w in (fused, plain))

    assert first.sha256() == second.sha256()


def test_anchors_come_from_the_state_dict_inside_any_usual_wrapper(tmp_path):
    grid = torch.arange(1.5, 19).reshape(3, 1, 3, 1, 1, 2)
    state = {f"module.{key}": torch.tensor(value) for key, value in TINY.weights.items()}
    torch.save(
        {"model": {}, "ema": state | {"module.model.77.anchor_grid": grid}}, tmp_path / "a.pt"
    )

    assert load_model(tmp_path / "a.pt").manifest.levels[1].anchors[0] == (7.5, 8.5)
    with pytest.raises(ModelError, match="--anchors does not apply"):
        load_model(tmp_path / "a.pt", ModelOptions(anchors="any.txt"))


def test_what_a_bare_tiny_does_not_record_is_said_and_can_be_given(tmp_path, caplog):
    path = save_state_dict(tmp_path / "a.pt", TINY.weights)
    with caplog.at_level(logging.INFO):
        load_model(path)
    for advice in ("--cfg yolov7-tiny-silu", "--anchors", "--names", "using 640x640"):
        assert advice in caplog.text

    anchors = write_text(tmp_path / "anchors.txt", "\ufeff" + ",  ".join(map(str, range(1, 19))))
    model = load_model(path, ModelOptions(cfg="yolov7-tiny-silu", anchors=anchors))

    assert model.graph.nodes[2].op == ops.SILU
    assert model.manifest.levels[2].anchors == ((13, 14), (15, 16), (17, 18))
    with pytest.raises(ModelError, match=r"anchors.txt: 4 numbers, but the model needs 18"):
        load_model(path, ModelOptions(anchors=write_text(anchors, "1,2,3,4")))


def test_a_custom_state_dict_needs_its_yaml(tmp_path):
    model = lively(load_model(cfg := write_text(tmp_path / "net.yaml", YAML)))
    path = save_state_dict(tmp_path / "best.pt", model.weights)

    with pytest.raises(ModelError, match="Name its model YAML with --cfg"):
        load_model(path)
    assert load_model(path, ModelOptions(cfg=cfg)).sha256() == model.sha256()
    assert load_model(path.rename(tmp_path / "net.pt")).sha256() == model.sha256()


@pytest.mark.parametrize(
    ("weights", "message"),
    [
        (TINY.weights | {"model.77.m_kpt.0.weight": np.ones(2)}, "m_kpt.0.weight is no part of"),
        (TINY.weights | {"model.3.bn.bias": np.ones(3)}, r"model.3.bn.bias has shape \(3,\)"),
        ({k: v for k, v in TINY.weights.items() if k != "model.3.bn.bias"}, "model.3.bn"),
        ({"fc.weight": np.ones(2)}, "'fc.weight', are not those of a YOLOv7 model"),
    ],
)
def test_tensors_of_another_network_are_refused_by_name(tmp_path, weights, message):
    with pytest.raises(ModelError, match=f"a.pt: .*{message}"):
        load_model(save_state_dict(tmp_path / "a.pt", weights))


def test_a_bubbliiiing_backbone_starts_a_training_with_that_familys_rules(tmp_path):
    stem = build_model("bubbliiiing-l").weights["model.0.conv.weight"] + 1
    path = save_state_dict(tmp_path / "backbone.pth", {"stem.0.conv.weight": stem})
    write_text(tmp_path / "yolo_anchors.txt", ", ".join(["7"] * 18))

    model, loaded = load_for_training(path, NO_OPTIONS, ["a", "b"], 1.0, 0)

    assert loaded == {"model.0.conv.weight"}
    np.testing.assert_array_equal(model.weights["model.0.conv.weight"], stem)
    assert (model.manifest.pad_value, model.manifest.eval_iou) == (128, 0.5)
    assert model.manifest.levels[0].anchors[0] == (7, 7)


def test_bubbliiiing_multiplies_by_a_lone_class_and_upstream_does_not():
    rules = [
        build_model(n, ["a"], width=0.1).manifest.score_rule for n in ("bubbliiiing-l", "yolov7")
    ]

    assert rules == ["product", "objectness"]


@FORMATS
def test_a_pickle_that_names_other_code_is_refused_and_nothing_runs(tmp_path, zipped):
    class MakesFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    torch.save({"model": MakesFolder()}, tmp_path / "a.pt", _use_new_zipfile_serialization=zipped)

    with pytest.raises(ModelError, match=r"a.pt: its pickle names '\w+.mkdir'"):
        load_model(tmp_path / "a.pt")
    assert not (tmp_path / "made").exists()


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("ultralytics.nn.tasks\nDetectionModel", "YOLOv8 or later"),
        ("models.common\nC3", "YOLOv5"),
        ("models.yolo\nIKeypoint", "pose"),
        ("models.yolo\nISegment", "segmentation"),
        ("models.common\nSwinTransformerBlock", "SwinTransformerBlock"),
    ],
)
def test_other_families_are_refused_by_name(tmp_path, name, message):
    with pytest.raises(ModelError, match=message):
        load_model(write_pickle(tmp_path / "a.pt", b"\x80\x02c" + name.encode() + b"\n."))


@pytest.mark.parametrize(
    "content",
    [
        b"\x80\x02Nr\xff\xff\xff\x7f.",  # a memo index of two billion
        b"\x80\x02})" + b"\x85" * 200_000 + b"Ns.",  # a key nested 200,000 deep
        b"\x80\x02X\xff\xff\xff\x7fa.",  # a string that claims 2 GB
        b"\x80\x02cmodels.yolo\nModel\n)\x81q\x00"  # a module that contains itself
        + pickle.dumps({"_parameters": {}, "_buffers": {}, "_modules": {"a": None}}, 2)[2:-1]
        .replace(b"q\x00", b"")
        .replace(b"N", b"h\x00")
        + b"b.",
    ],
    ids=["memo", "nesting", "length", "cycle"],
)
def test_a_small_pickle_cannot_ask_for_unbounded_work(tmp_path, content):
    with pytest.raises(ModelError, match=r"a.pt: "):
        load_model(write_pickle(tmp_path / "a.pt", content))


@FORMATS
@pytest.mark.parametrize("share", [0, 0.01, 0.99])
def test_a_truncated_file_is_refused(tmp_path, zipped, share):
    path = save_state_dict(tmp_path / "a.pt", TINY.weights, _use_new_zipfile_serialization=zipped)
    path.write_bytes(path.read_bytes()[: int(share * path.stat().st_size)])

    with pytest.raises(ModelError, match=r"a.pt: .*(truncated|not a PyTorch file)"):
        load_model(path)


def test_activation_and_epsilon_come_from_the_modules_not_the_yaml(shared, tmp_path):
    source = shared / "reference/wongkinyiu/yolov7-deploy.pt"
    edit_pickle(source, tmp_path / "a.pt", b"activation\nSiLU", b"activation\nReLU")
    edit_pickle(tmp_path / "a.pt", tmp_path / "b.pt", *(struct.pack(">d", e) for e in (1e-3, 1e-5)))

    model = load_model(tmp_path / "b.pt")

    assert [n.op for n in model.graph.nodes[1:3]] == [ops.BatchNorm(1e-5), ops.Activation("relu")]
    assert not np.allclose(run(model)[0], run(load_model(source))[0])


def test_an_upstream_checkpoint_opens_without_torch(shared):
    code = "import sys; from yoloship.model.load import load_model; load_model(sys.argv[1]); "
    code += "print('torch' in sys.modules)"
    path = shared / "reference/wongkinyiu/yolov7-tiny-torch1.pt"

    assert subprocess.check_output([sys.executable, "-c", code, path], text=True) == "False\n"
