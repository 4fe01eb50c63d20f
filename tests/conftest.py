"""`pytest` runs the kernels on numba's simulator; `pytest -m gpu` runs on a real device."""

import os
from pathlib import Path

import pytest
from hypothesis import settings

SHARED = Path(__file__).resolve().parents[2] / "shared"

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=50, database=None)
settings.load_profile("seeded")


def pytest_configure(config):
    # These are read once, when numba, Triton and the CUDA driver load.
    if config.option.markexpr != "gpu":
        os.environ["NUMBA_ENABLE_CUDASIM"] = os.environ["TRITON_INTERPRET"] = "1"
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    if "PYTEST_XDIST_WORKER" in os.environ:
        os.environ["OMP_NUM_THREADS"] = "1"


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and item.config.option.markexpr != "gpu":
        pytest.skip("needs a GPU: run `pytest -m gpu`")


@pytest.fixture(scope="session", autouse=True)
def _own_cache_folder(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session")
def shared():
    """The folder of reference vectors and datasets beside the checkout."""
    if not SHARED.is_dir():
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{SHARED} is absent")
    return SHARED


@pytest.fixture
def cli(capsys):
    """Run the command line in this process; returns exit code, standard output and error."""
    from yoloship.cli.main import main

    def run(*arguments):
        capsys.readouterr()
        with pytest.raises(SystemExit) as stop:
            main([str(argument) for argument in arguments])
        return (stop.value.code, *capsys.readouterr())

    return run
