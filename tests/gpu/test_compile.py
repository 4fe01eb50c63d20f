"""The kernels compile for each supported GPU, with the arguments that the pipeline passes."""

import ctypes
import json
import os
import re
import subprocess
import sys

import numpy as np
import pytest

from tests.gpu.double import NetworkOnDouble, StrictCuda
from tests.support import manifest_of, random_maps
from yoloship.runtime.detections import Settings
from yoloship.runtime.gpu.arguments import c_types
from yoloship.runtime.gpu.runner import GpuRunner

COMPILE = """
import importlib, json, sys, numpy
from yoloship.runtime.gpu import compiler

vars(numpy).pop("row_stack", None)  # as in NumPy 2.5
jobs, arch = json.load(sys.stdin)
ptx_of, results = compiler.compile_ptx, []
compiler.compile_ptx = lambda *job: results.append({"ptx": ptx_of(*job)}) or results[-1]["ptx"]
for module, name, signature in jobs:
    kernel = getattr(importlib.import_module(module), name)
    cubin, _ = compiler.compile_cubin(kernel, tuple(map(tuple, signature)), tuple(arch))
    results[-1]["magic"] = cubin[1:4].decode()
    compiler.compile_cubin.cache_clear()  # the second time, it must come whole from the disk
    assert compiler.compile_cubin(kernel, tuple(map(tuple, signature)), tuple(arch)) == (cubin, _)
json.dump(results, sys.stdout)
"""


class Constant:
    manifest = manifest_of(16, 16)

    def run(self, batch):
        return random_maps(self.manifest)


@pytest.fixture(scope="module")
def launched():
    """Each kernel and signature that the pipeline launches, for FP32 and FP16 networks."""
    found = set()
    for dtype in (np.float32, np.float16):
        pipeline = GpuRunner(
            cuda := StrictCuda(), lambda c, d=dtype: NetworkOnDouble(c, Constant(), d)
        )
        pipeline.detect([np.zeros((4, 4, 3), np.uint8)], Settings(1))
        found |= {
            (kernel.__module__, kernel.__name__, signature) for kernel, signature in cuda.compiled
        }
    return sorted(found)


@pytest.mark.parametrize(
    "arch", [(7, 5), (8, 7), (9, 0), (12, 0)], ids=lambda a: f"sm_{a[0]}{a[1]}"
)
def test_kernels_compile_without_double_precision(launched, arch):
    environment = os.environ | {"NUMBA_ENABLE_CUDASIM": "0"}
    job = json.dumps([launched, arch])

    done = subprocess.run(
        [sys.executable, "-c", COMPILE], input=job, env=environment, text=True, capture_output=True
    )

    assert done.returncode == 0, done.stderr[-4000:]
    assert len(launched) == 5
    for (_, name, signature), result in zip(launched, json.loads(done.stdout), strict=True):
        assert result["magic"] == "ELF"
        assert ".f64" not in result["ptx"], name
        packed = [8 * ctypes.sizeof(each) for each in c_types(signature)]
        declared = re.search(r"\.entry[^(]*\(([^)]*)\)", result["ptx"])[1]
        assert [int(bits) for bits in re.findall(r"\.param \.[a-z](\d+)", declared)] == packed


COMPILE_TRITON = """
import json, sys, torch, triton
from triton.backends.compiler import GPUTarget
from yoloship.model import ops
from yoloship.model.backends.tensor_cores import kernels, launches, tiles

arch, shared_bytes = map(int, sys.argv[1:])
chip, compiled = tiles.Chip(16, shared_bytes), []

class Absent:
    get_current_device = get_current_stream = lambda *_: 0
    get_current_target = lambda _: GPUTarget("cuda", arch, 32)

triton.runtime.driver.set_active(Absent())
for kernel in (kernels.convolution_kernel, kernels.window_kernel):
    kernel.run = lambda *a, run=kernel.run, **k: compiled.append(run(*a, **k | {"warmup": True}))
maps = torch.empty(1, 160, 160, 256).half().permute(0, 3, 1, 2)
for source in (maps, torch.empty(1, 3, 160, 160).half()):
    op, weight = ops.Conv(256, 3, 1, 1), torch.zeros(256, source.shape[1], 3, 3).numpy()
    packed = launches.Convolution.packed(op, ops.SILU, [weight], [weight[:, 0, 0, 0]], "cpu")
    packed.launch(source, maps, tiles.choose_tile(packed.product(source, maps), chip))
launches.launch_window(ops.MaxPool(2, 2), maps, maps)
json.dump([(each.asm["ptx"], each.metadata.shared) for each in compiled], sys.stdout)
"""


@pytest.mark.parametrize(
    ("arch", "shared_bytes"), [(87, 163 << 10), (90, 227 << 10), (120, 99 << 10)]
)
def test_the_convolution_compiles_to_tensor_cores_within_shared_memory(
    arch, shared_bytes, tmp_path
):
    pytest.importorskip("triton")
    environment = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    command = [sys.executable, "-c", COMPILE_TRITON, str(arch), str(shared_bytes)]

    done = subprocess.run(command, env=environment, text=True, capture_output=True)

    assert done.returncode == 0, done.stderr[-4000:]
    compiled = json.loads(done.stdout)
    assert ["mma" in ptx for ptx, _ in compiled] == [True, True, False]
    assert all(".f64" not in ptx and shared <= shared_bytes for ptx, shared in compiled)
