import cv2
import pytest

from tests.support import small_model
from yoloship.artefact.manifest import Canvas
from yoloship.export import export
from yoloship.model.checkpoint import save_checkpoint
from yoloship.runtime.probe import structured_picture


@pytest.fixture(scope="module", autouse=True)
def cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(folder := tmp_path_factory.mktemp("cache")))
        yield folder / "yoloship"


@pytest.fixture(scope="session")
def photos(tmp_path_factory):
    """A plain folder of 30 pictures, the fewest that leave the gate its 20."""
    folder = tmp_path_factory.mktemp("photos")
    for number in range(30):
        cv2.imwrite(str(folder / f"{number}.png"), structured_picture(Canvas(80, 64), number))
    return folder


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    save_checkpoint(small_model(), path := tmp_path_factory.mktemp("float") / "tiny.safetensors")
    return path


@pytest.fixture(scope="session")
def float_onnx(checkpoint):
    return export(checkpoint).path
