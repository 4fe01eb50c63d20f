from contextlib import ExitStack

import httpx
import pytest

from benchmarks.serving import make_jpegs
from tests.serve.support import NAMES, Held
from tests.support import small_model
from yoloship import Detector
from yoloship.artefact.manifest import Canvas
from yoloship.export import export
from yoloship.model.checkpoint import save_checkpoint
from yoloship.serve import serving


@pytest.fixture(scope="package", autouse=True)
def _no_key_from_the_environment():
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("YOLOSHIP_API_KEY", raising=False)
        yield


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    path = tmp_path_factory.mktemp("served") / "pets.safetensors"
    save_checkpoint(small_model("64x32", NAMES), path)
    return export(path, batch="1:4:8", out=path.with_suffix(".onnx")).path


@pytest.fixture(scope="session")
def detector(model):
    with Detector(model) as opened:
        yield opened


@pytest.fixture(scope="session")
def jpegs():
    """Each has its own size, so that no two results can be alike."""
    return [make_jpegs(Canvas(120 + index, 80), index + 1)[-1] for index in range(32)]


@pytest.fixture
def start(detector):
    """Start a server, by default of `detector` as `pets`, and return a client of it."""
    with ExitStack() as stack:

        def start(models=None, **options):
            url = stack.enter_context(serving(models or {"pets": detector}, port=0, **options))
            return stack.enter_context(connect(url))

        yield start


@pytest.fixture(scope="package")
def client(detector, _no_key_from_the_environment):
    with serving({"pets": detector}, port=0) as url, connect(url) as opened:
        yield opened


@pytest.fixture
def held(model, start):  # after `start`, so that it lets go before the servers stop
    with Held(model) as opened:
        yield opened
        opened.release()


def connect(url):
    return httpx.Client(base_url=url, timeout=60, trust_env=False, verify=False)
