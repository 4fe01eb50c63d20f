"""Every TensorRT name in the package exists in the bindings of 10.3, 10.16, 11.4 and RTX."""

import ast
import csv
from pathlib import Path

import pytest

import yoloship

# The class of what each call returns. A variable keeps that class throughout its file.
RETURNS = {
    "Builder": "Builder",
    "OnnxParser": "OnnxParser",
    "Runtime": "Runtime",
    "build_serialized_network": "IHostMemory",
    "create_builder_config": "IBuilderConfig",
    "create_execution_context": "IExecutionContext",
    "create_network": "INetworkDefinition",
    "create_optimization_profile": "IOptimizationProfile",
    "create_runtime_cache": "IRuntimeCache",
    "create_runtime_config": "IRuntimeConfig",
    "create_timing_cache": "ITimingCache",
    "deserialize_cuda_engine": "ICudaEngine",
    "get_input": "ITensor",
    "get_timing_cache": "ITimingCache",
}
# Called only for TensorRT-RTX.
RTX_ONLY = {
    "BuilderFlag.REQUIRE_USER_ALLOCATION",
    "DynamicShapesKernelSpecializationStrategy",
    "DynamicShapesKernelSpecializationStrategy.EAGER",
    "ICudaEngine.create_runtime_config",
    "IExecutionContext.is_stream_capturable",
    "IRuntimeCache.deserialize",
    "IRuntimeCache.serialize",
    "IRuntimeConfig.create_runtime_cache",
    "IRuntimeConfig.dynamic_shapes_kernel_specialization_strategy",
    "IRuntimeConfig.set_execution_context_allocation_strategy",
    "IRuntimeConfig.set_runtime_cache",
}


def names_used(source):
    nodes = list(ast.walk(ast.parse(source)))
    if not any(isinstance(node, ast.Name) and node.id == "trt" for node in nodes):
        return set()
    classes = {"trt": ""}
    for node in nodes:
        if isinstance(node, ast.Assign | ast.NamedExpr) and isinstance(node.value, ast.Call):
            call = getattr(node.value.func, "attr", "")
            assert call in RETURNS or not call.startswith("create_"), f"add {call} to RETURNS"
            for target in getattr(node, "targets", None) or [node.target]:
                if call in RETURNS:
                    classes[ast.unparse(target)] = RETURNS[call] + "."
    used = set()
    for node in (node for node in nodes if isinstance(node, ast.Attribute)):
        owner = node.value
        if (prefix := classes.get(ast.unparse(owner))) is not None:
            used.add(prefix + node.attr)
        elif isinstance(owner, ast.Attribute) and ast.unparse(owner.value) == "trt":
            used.add(f"{owner.attr}.{node.attr}")
        elif isinstance(owner, ast.Call) and getattr(owner.func, "attr", "") in RETURNS:
            used.add(f"{RETURNS[owner.func.attr]}.{node.attr}")
    return used - {"__version__"}


@pytest.fixture(scope="module")
def used():
    files = Path(yoloship.__file__).parent.rglob("*.py")
    texts = (file.read_text(encoding="utf-8") for file in files)
    return set().union(*(names_used(text) for text in texts if "trt" in text))


def test_the_scan_sees_flags_and_methods():
    source = (
        "b = trt.Builder(x)\nif c := b.create_builder_config(): c.set_flag(trt.BuilderFlag.FP16)"
    )

    assert names_used(source) == {
        *("Builder", "Builder.create_builder_config", "IBuilderConfig.set_flag"),
        *("BuilderFlag", "BuilderFlag.FP16"),
    }


@pytest.mark.parametrize("release", ["10.3", "10.16", "11.4", "rtx"])
def test_every_name_that_we_call_exists(shared, used, release):
    with (shared / "reference/tensorrt-names.tsv").open() as file:
        present = {
            row["name"] for row in csv.DictReader(file, delimiter="\t") if row[release] == "y"
        }

    assert used >= {"IExecutionContext.execute_async_v3", "Builder.build_serialized_network"}
    assert used - present <= (set() if release == "rtx" else RTX_ONLY)
