"""The kernels compile for each supported GPU, with the arguments that the pipeline passes."""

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
from yoloship.runtime.gpu.arguments import signature_of
from yoloship.runtime.gpu.epilogue_kernel import epilogue_kernel
from yoloship.runtime.gpu.interface import DeviceArray
from yoloship.runtime.gpu.pipeline import GpuPipeline

COMPILE = """
import importlib, json, sys
from yoloship.runtime.gpu import compiler

jobs, arch = json.load(sys.stdin)
ptx_of, results = compiler.compile_ptx, []
compiler.compile_ptx = lambda *job: results.append({"ptx": ptx_of(*job)}) or results[-1]["ptx"]
for module, name, signature in jobs:
    kernel = getattr(importlib.import_module(module), name)
    cubin, _ = compiler.compile_cubin(kernel, tuple(map(tuple, signature)), tuple(arch))
    results[-1]["magic"] = cubin[1:4].decode()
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
        pipeline = GpuPipeline(
            cuda := StrictCuda(), lambda c, d=dtype: NetworkOnDouble(c, Constant(), d)
        )
        pipeline.detect([np.zeros((4, 4, 3), np.uint8)], Settings(1))
        found |= {
            (kernel.__module__, kernel.__name__, signature) for kernel, signature in cuda.compiled
        }
        pointer = DeviceArray(0, (), np.dtype(dtype))
        bias = DeviceArray(0, (), np.dtype(np.float32))
        signature = signature_of([pointer, 0, bias, 0, 0.0, pointer, 0, pointer, 0, 0, 0])
        found.add((epilogue_kernel.__module__, epilogue_kernel.__name__, signature))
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
    assert len(launched) == 7
    for (_, name, signature), result in zip(launched, json.loads(done.stdout), strict=True):
        assert result["magic"] == "ELF"
        assert ".f64" not in result["ptx"], name
        # The launcher packs 64 bits for a pointer or an integer, and 7 such for an array.
        widths = {"pointer": [64], "array": [64] * 7, "scalar": [64]}
        packed = [
            w for arg in signature for w in ([32] if arg == ("scalar", "f") else widths[arg[0]])
        ]
        declared = re.search(r"\.entry[^(]*\(([^)]*)\)", result["ptx"])[1]
        assert [int(bits) for bits in re.findall(r"\.param \.[a-z](\d+)", declared)] == packed
