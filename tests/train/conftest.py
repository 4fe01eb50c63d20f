import pytest

from tests.train.shapes import write_shapes

SMALL = {"width": 0.06, "size": 64, "batch": 4, "epochs": 2, "device": "cpu"}


@pytest.fixture(scope="session")
def shapes(tmp_path_factory):
    return write_shapes(tmp_path_factory.mktemp("shapes"))


@pytest.fixture
def run(shapes, tmp_path, monkeypatch):
    """Train a very small model into a folder of `tmp_path`, without the slow plots."""
    from yoloship.train import report, train

    monkeypatch.setattr(report, "write_results", lambda *_: None)

    def run(out="run", model="yolov7-tiny", data=shapes, **changes):
        small = SMALL if str(model).startswith("yolov7") else SMALL | {"width": None}
        return train(model, data, tmp_path / out, **small | changes)

    return run


@pytest.fixture
def darknet_cfg(tmp_path):
    """Write a two-level Darknet network with two and three anchors, coarsest first."""

    def write(batch_norm=1):
        hidden = f"[convolutional]\nbatch_normalize={batch_norm}\nfilters=16\nsize=3\npad=1\n"
        hidden += "activation=leaky\n"

        def head(mask):
            return (
                f"[convolutional]\nfilters={7 * len(mask.split(','))}\nsize=1\nactivation=linear\n"
                f"[yolo]\nmask={mask}\nanchors=10,10,14,14,18,18,22,22,30,30\nclasses=2\nnum=5\n"
            )

        path = tmp_path / "small.cfg"
        path.write_text(
            "[net]\nwidth=64\nheight=64\nchannels=3\n"
            + (hidden + "stride=2\n") * 4
            + head("3,4")
            + "[route]\nlayers=2\n"
            + hidden
            + head("0,1,2")
        )
        return path

    return write
