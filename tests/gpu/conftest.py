"""Every test that takes `rig` runs on the strict double and, marked `gpu`, on a real device."""

import sys

import numpy as np
import pytest


class DoubleRig:
    real = False

    def __init__(self):
        from tests.gpu.double import StrictCuda

        self.cuda = StrictCuda()

    def model_network(self, model):
        from tests.gpu.double import NetworkOnDouble
        from yoloship.model.backends.pytorch import TorchNetwork

        return NetworkOnDouble(self.cuda, TorchNetwork(model, batch=model.manifest.batch))

    def on_gpu(self, array, view=lambda whole: whole):
        from tests.gpu.double import FakeGpuArray

        return FakeGpuArray(self.cuda, array, view)


class DeviceRig:
    real = True

    def __init__(self):
        from yoloship.runtime.devices import choose_gpu
        from yoloship.runtime.gpu.driver import DriverCuda

        self.cuda = DriverCuda(choose_gpu("cuda"))

    def model_network(self, model):
        from yoloship.model.backends.pytorch_gpu import TorchDeviceNetwork

        return TorchDeviceNetwork(model, self.cuda)

    def on_gpu(self, array, view=lambda whole: whole):
        return view(pytest.importorskip("cupy").asarray(np.ascontiguousarray(array)))


@pytest.fixture(params=["double", pytest.param("device", marks=pytest.mark.gpu)])
def rig(request):
    return DoubleRig() if request.param == "double" else DeviceRig()


@pytest.fixture(autouse=True)
def _quick_thread_switches():
    """The simulator polls its threads, and holds the interpreter for a whole interval each time."""
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    yield
    sys.setswitchinterval(interval)
