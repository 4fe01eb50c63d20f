"""The TensorRT adapter, on a strict mock of each flavour. No GPU runs here."""

import hashlib
import json
import re
import shlex
import sys
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import onnx
import pytest

from tests.runtime.toy import changed, picture, toy_model, with_weight, write_checkpoint, write_onnx
from tests.runtime.vendor_mocks import FakeTensorRT, NestingCuda, RealSession
from tests.support import assert_same_boxes, share_matched
from yoloship import Detector
from yoloship.artefact.manifest import Level
from yoloship.artefact.reader import manifest_beside, onnx_beside, read_manifest
from yoloship.artefact.records import EngineRecord
from yoloship.errors import DeviceError, MissingExtraError, ModelError, ParityError
from yoloship.export import api, export, tensorrt
from yoloship.runtime import devices
from yoloship.runtime.backends import tensorrt_engine, tensorrt_library
from yoloship.runtime.detections import Settings
from yoloship.runtime.letterbox import as_floats
from yoloship.runtime.probe import make_probe, probe_input

VERSIONS = {"tensorrt": "10.3.0", "tensorrt_rtx": "1.7.1"}
SIZE, CONF = "32x16", 0.4
IMAGES = [picture(variant, 32, 16) for variant in range(3)]
rtx_only = pytest.mark.parametrize("machine", ["tensorrt_rtx"], indirect=True)


class Machine:
    """One GPU, one flavour of TensorRT, and plans for it."""

    def __init__(self, flavour, folder, monkeypatch):
        self.flavour, self.folder = flavour, folder
        self.trt = FakeTensorRT(flavour, VERSIONS[flavour])
        self.gpu, self.driver = devices.Gpu(0, "RTX 4090", (8, 9)), (13, 0)
        monkeypatch.setenv("XDG_CACHE_HOME", str(folder / "cache"))
        monkeypatch.setitem(sys.modules, flavour, self.trt)
        monkeypatch.setattr(devices, "gpus", lambda: (self.gpu,))
        monkeypatch.setattr("yoloship.runtime.gpu.driver.DriverCuda", self._new_cuda)
        monkeypatch.setattr(devices, "driver_version", lambda: self.driver)
        monkeypatch.setattr(tensorrt_engine, "load_tensorrt", tensorrt_library.TensorRT)
        for module in (tensorrt_engine, tensorrt_library):
            monkeypatch.setattr(module, "installed_flavours", lambda: [flavour])

    def _new_cuda(self, gpu):
        self.cuda = self.trt.cuda = NestingCuda()
        return self.cuda

    def build(self, model=None, name="model.engine", **options):
        path, version = self.folder / name, self.trt.__version__
        source = write_onnx(self.folder, model or toy_model(SIZE), name=f"{name}.onnx", **options)
        path.write_bytes(plan := version.encode() + b"\n" + source.read_bytes())
        manifest = read_manifest(source)
        feed = {"images": as_floats(probe_input(manifest)).repeat(manifest.batch.min, 0)}
        probe = make_probe([output[0] for output in RealSession(source).run(None, feed)], 0)
        digest = hashlib.sha256(plan).hexdigest()
        record = EngineRecord(digest, "", self.flavour, version, "an Orin", False, probe)
        manifest_beside(path).write_text(changed(manifest, engine=record).to_json())
        return path

    def compilations_to_open(self, path):
        before = self.trt.compilations
        Detector(path).close()
        return self.trt.compilations - before

    def cache_files(self):
        return sorted(self.folder.glob("cache/yoloship/rtx-kernels/*"))


@pytest.fixture(params=VERSIONS)
def machine(request, tmp_path, monkeypatch):
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)  # the simulator polls its threads
    yield Machine(request.param, tmp_path, monkeypatch)
    sys.setswitchinterval(interval)


def assert_as_on_the_cpu(found, path, images):
    with Detector(onnx_beside(path), device="cpu") as cpu:
        for ours, expected in zip(found, cpu(images, conf=CONF), strict=True):
            assert len(expected) > 0
            assert_same_boxes(ours, expected)


@pytest.mark.parametrize(("layout", "batch"), [("heads", "1:2:2"), ("decoded", "2")])
def test_an_engine_replays_as_a_graph_from_any_thread(machine, layout, batch):
    path = machine.build(layout=layout, batch=batch)

    with Detector(path) as detector, ThreadPoolExecutor(1) as pool:
        found = pool.submit(detector, IMAGES, conf=CONF).result()

    assert (detector.backend, detector.device) == (machine.flavour, "cuda:0")
    assert machine.cuda.replays == 3  # the probe, a full batch and a partial one
    assert_as_on_the_cpu(found, path, IMAGES)


@rtx_only
def test_an_engine_that_cannot_be_captured_runs_on_the_stream(machine):
    machine.trt.capturable = False

    with Detector(path := machine.build()) as detector:
        assert_as_on_the_cpu(detector(IMAGES[:1], conf=CONF), path, IMAGES[:1])

    assert machine.cuda.captures == 0


@rtx_only
def test_heads_of_one_size_keep_their_own_anchors(machine):
    levels = tuple(Level(8, ((side, side),)) for side in (4, 8, 12, 16, 20))

    with Detector(path := machine.build(toy_model(SIZE, levels=levels))) as detector:
        assert_as_on_the_cpu(detector(IMAGES[:1], conf=CONF), path, IMAGES[:1])


def test_another_tools_plan_gives_its_own_batch_range_and_types(machine):
    proto = onnx.load(write_onnx(machine.folder, toy_model(SIZE), batch="1:2:5", name="half.onnx"))
    for value in [*proto.graph.input, *proto.graph.output]:
        value.type.tensor_type.elem_type = onnx.TensorProto.FLOAT16
    for tensor in proto.graph.initializer:
        half = onnx.numpy_helper.to_array(tensor).astype(np.float16)
        tensor.CopyFrom(onnx.numpy_helper.from_array(half, tensor.name))
    plan = machine.folder / "trtexec.plan"
    plan.write_bytes(machine.trt.__version__.encode() + b"\n" + proto.SerializeToString())
    source = write_onnx(machine.folder, toy_model(SIZE))

    with Detector(plan, manifest=source) as detector, Detector(source, device="cpu") as cpu:
        assert str(detector.manifest.batch) == "1:2:5"
        assert share_matched(detector(IMAGES[0], conf=CONF), cpu(IMAGES[0], conf=CONF)) == 1
        with pytest.raises(ModelError, match="1:2:5"):
            detector.time_stages(IMAGES * 2, Settings())


def test_a_plan_that_is_not_its_manifests_network_is_refused(machine):
    path = machine.build()

    with pytest.raises(ModelError, match="its manifest needs tensors"):
        Detector(path, manifest=write_onnx(machine.folder, toy_model(SIZE, names=("one",))))
    machine.trt.format = machine.trt.TensorFormat.CHW4
    with pytest.raises(ModelError, match="must be linear"):
        Detector(path)


def test_a_plan_of_another_version_names_both_and_the_rebuild_command(machine):
    path = machine.build(name="it's $HOME.engine")
    machine.trt.__version__ = newer = machine.trt.__version__ + ".99"

    with pytest.raises(ModelError) as refusal:
        Detector(path)

    message, _, command = str(refusal.value).partition("Rebuild it here: ")
    built, present = f"{VERSIONS[machine.flavour]} for an Orin", f"{newer} on RTX 4090"
    assert all(part in message for part in (built, present, "deserialize_cuda_engine went wrong"))
    assert "noise" not in message
    assert shlex.split(command) == [
        *("yoloship", "export", str(onnx_beside(path))),
        *("--format", "trt", "--precision", "fp32", "--out", str(path)),
    ]
    assert machine.cuda.closed


@pytest.mark.parametrize(
    "call",
    ["create_execution_context", "set_input_shape", "set_tensor_address", "execute_async_v3"],
)
def test_a_call_that_fails_silently_raises_with_the_loggers_reason(machine, call):
    path, machine.trt.fail = machine.build(), call

    with pytest.raises(DeviceError, match=f"TensorRT cannot .*: {call} went wrong"):
        Detector(path)

    assert machine.cuda.closed


@pytest.mark.parametrize("gain", [1.5, np.nan])
def test_an_engine_that_computes_something_else_is_refused_as_it_loads(machine, gain):
    machine.trt.gain = gain

    with pytest.raises(ParityError, match="differ from its source's"):
        Detector(machine.build())

    assert not machine.cuda.memory


@pytest.mark.parametrize("closed", [True, False], ids=["closed", "dropped"])
def test_everything_is_freed_and_each_object_before_the_one_that_made_it(machine, closed, caplog):
    caplog.set_level("INFO", "yoloship")  # a handler that keeps its records
    detector = Detector(machine.build())
    assert machine.trt.freed == []

    if closed:
        detector.close()
    else:
        del detector

    rtx = ["RtxContext", "Cache", "Config", "RtxEngine"]
    assert machine.trt.freed == [*(rtx if machine.trt.rtx else ["Context", "Engine"]), "Runtime"]
    assert machine.cuda.closed
    assert not machine.cuda.memory


def test_an_engine_on_the_cpu_is_refused_with_the_file_to_use_instead(machine):
    with pytest.raises(DeviceError, match=r"only on an NVIDIA GPU.*model\.engine\.onnx"):
        Detector(machine.build(), device="cpu")


@pytest.mark.parametrize("version", ["8.6.1", "12.0.0"])
def test_an_unsupported_version_gets_a_plain_message(machine, version):
    machine.trt.__version__ = version

    with pytest.raises(MissingExtraError, match=f"{version} is not supported.*pip install"):
        Detector(machine.build())


def test_an_absent_or_broken_tensorrt_gives_the_install_command(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorrt", None)
    with pytest.raises(MissingExtraError, match=re.escape("[trt]")):
        tensorrt_library.TensorRT("tensorrt")

    monkeypatch.delitem(sys.modules, "tensorrt")
    (tmp_path / "tensorrt.py").write_text("raise ImportError('libnvinfer.so.10: not found')")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(DeviceError, match=r"libnvinfer.*\[trt\]"):
        tensorrt_library.TensorRT("tensorrt")


def test_rtx_compiles_once_and_classic_tensorrt_needs_no_cache(machine):
    path = machine.build()
    assert machine.compilations_to_open(path) == 1
    stamps = [file.stat().st_ino for file in machine.cache_files()]

    assert machine.compilations_to_open(path) == (0 if machine.trt.rtx else 1)
    assert len(stamps) == machine.trt.rtx
    assert [file.stat().st_ino for file in machine.cache_files()] == stamps  # not written again


@rtx_only
def test_the_kernel_cache_is_keyed_on_weights_gpu_and_driver(machine):
    path = machine.build()
    counts = [machine.compilations_to_open(path)]
    machine.build(with_weight(toy_model(SIZE), "head0.bias", lambda bias: bias + 1e-3))
    counts.append(machine.compilations_to_open(path))
    machine.gpu = machine.gpu._replace(name="RTX 4060")
    counts.append(machine.compilations_to_open(path))
    machine.driver = (13, 1)
    counts += [machine.compilations_to_open(path) for _ in range(2)]

    assert counts == [1, 1, 1, 1, 0]


@rtx_only
@pytest.mark.parametrize(
    "damage",
    [lambda good: b"", lambda good: good[:30], lambda good: good[:-1] + b"\7"],
    ids=["empty", "truncated", "changed"],
)
def test_a_damaged_kernel_cache_never_reaches_tensorrt_and_is_replaced(machine, damage):
    machine.compilations_to_open(path := machine.build())
    (file,) = machine.cache_files()
    file.write_bytes(damage(good := file.read_bytes()))

    assert machine.compilations_to_open(path) == 1
    assert machine.trt.deserialized == []
    assert file.read_bytes() == good


@rtx_only
@pytest.mark.parametrize(
    "call", ["create_runtime_cache", "deserialize", "set_runtime_cache", "serialize"]
)
def test_a_cache_that_tensorrt_refuses_only_costs_time(machine, call):
    if call == "deserialize":
        machine.compilations_to_open(machine.build())
    machine.trt.fail = call

    assert machine.compilations_to_open(machine.build()) == 1


@pytest.fixture
def building(machine, monkeypatch):
    """The mock also builds: its plan is its version and the ONNX file."""
    version = machine.trt.__version__
    library = SimpleNamespace(flavour=machine.flavour, version=version)
    for module in (api, tensorrt):
        monkeypatch.setattr(module, "choose_builder", lambda: library)
    monkeypatch.setattr(tensorrt, "build_plan", lambda file, _: f"{version}\n".encode() + file)
    return write_checkpoint(machine.folder, toy_model(SIZE))


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_parity_passes_a_true_engine_and_fails_a_wrong_one(machine, building, cli, precision):
    exported = export(building, "trt", precision=precision)

    assert (exported.parity.passed, exported.manifest.engine.ran) == (True, True)
    assert exported.parity.stages[-1].backends == (f"{machine.flavour} (cuda:0, {precision})",)
    assert cli("parity", building, exported.path)[0] == 0
    machine.trt.gain = 1.05  # too little for the probe
    code, out, _ = cli("parity", building, exported.path)
    assert (code, "engine failed" in out) == (1, True)
    with pytest.raises(ParityError, match="engine failed"):
        export(building, "trt", precision=precision, out=machine.folder / "wrong.engine")
    assert not list(machine.folder.glob("wrong*"))


def test_an_engine_that_could_not_run_is_exported_but_does_not_pass(building, monkeypatch, cli):
    monkeypatch.setattr(devices, "gpus", tuple)

    exported = export(building, "trt")
    code, out, _ = cli("parity", building, exported.path, "--json")

    report = json.loads(out)
    assert (code, report["passed"], report["stages"][-1]["status"]) == (2, False, "built, not run")
    assert (exported.parity.passed, exported.manifest.engine.ran) == (False, False)
