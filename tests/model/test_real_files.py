"""What real weight files hold that tidy ones do not."""

import zipfile

import numpy as np
import pytest
import torch

from tests.runtime import toy
from yoloship.errors import ModelError
from yoloship.export import export
from yoloship.model.load import load_model
from yoloship.model.network import Network

SQUEEZE_EXCITE = """[net]\nwidth=32\nheight=32\nchannels=3
[convolutional]\nfilters=4\nsize=3\nstride=8\npad=1\nactivation=swish
[avgpool]
[convolutional]\nfilters=4\nsize=1\nactivation=logistic
[scale_channels]\nfrom=-3
[convolutional]\nfilters=6\nsize=1\nactivation=linear
[yolo]\nmask=0\nanchors=10,10\nclasses=1\nnum=1
"""


def test_squeeze_excite_scales_each_channel_by_a_function_of_the_means(tmp_path):
    (cfg := tmp_path / "net.cfg").write_text(SQUEEZE_EXCITE)
    model = load_model(cfg)

    with torch.no_grad():
        values = {
            name: value.numpy() for name, value in Network(model).trace(torch.rand(2, 3, 32, 32))
        }

    features = values["model.0.act"]
    np.testing.assert_allclose(values["model.1"][..., 0, 0], features.mean((2, 3)), atol=1e-6)
    np.testing.assert_allclose(values["model.3"], features * values["model.2.act"], atol=1e-6)
    for format, precision in (("onnx", "fp32"), ("trt", "fp16")):
        assert not export(cfg, format, precision=precision).parity.failed


@pytest.mark.parametrize(
    ("change", "cause"), [("from=-3\nscale_wh=1", "not supported"), ("from=-1,-3", "one layer")]
)
def test_other_forms_of_scale_channels_are_refused(tmp_path, change, cause):
    (cfg := tmp_path / "net.cfg").write_text(SQUEEZE_EXCITE.replace("from=-3", change))

    with pytest.raises(ModelError, match=cause):
        load_model(cfg)


@pytest.mark.parametrize("name", ["squeeze-excite.cfg", "tiny-negative-variance.weights"])
def test_the_darknet_cases_open_and_export(shared, tmp_path, name):
    assert export(shared / "cases/darknet" / name, out=tmp_path).parity.passed


def test_a_variance_that_epsilon_covers_opens_and_a_lower_one_does_not(tmp_path):
    def opened(variance):
        model = toy.with_weight(toy.toy_model(), "stem.bn.running_var", lambda v: 0 * v + variance)
        return load_model(toy.write_checkpoint(tmp_path, model))

    assert opened(-7e-44).weights["stem.bn.running_var"].max() < 0
    with pytest.raises(ModelError, match="negative variance"):
        opened(-1e-3)


@pytest.mark.parametrize("prefix", [b"fork.", b"my_app.vendor.yolov7."])
def test_a_checkpoint_whose_classes_have_a_package_prefix_opens(shared, tmp_path, prefix):
    original = shared / "reference/wongkinyiu/yolov7-tiny.pt"
    with (
        zipfile.ZipFile(original) as old,
        zipfile.ZipFile(path := tmp_path / "fork.pt", "w") as new,
    ):
        for name in old.namelist():
            content = old.read(name)
            if name.endswith("data.pkl"):
                assert b"cmodels.yolo\n" in content
                content = content.replace(b"cmodels.", b"c" + prefix + b"models.")
            new.writestr(name, content)

    assert load_model(path).sha256() == load_model(original).sha256()
