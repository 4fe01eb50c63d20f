"""Evaluate any ONNX graph with ONNX Runtime."""

import os

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # it is on unless this precedes the import

from typing import Any

import onnx

from yoloship.errors import ModelError
from yoloship.extras import explain_missing_extras
from yoloship.threads import usable_cores

with explain_missing_extras():
    import onnxruntime


def open_session(
    model: onnx.ModelProto | bytes,
    origin: object,
    provider: Any = "CPUExecutionProvider",
    *,
    literal: bool = False,
    in_order: bool = False,
    threads: int | None = None,
) -> Any:
    """`literal` fuses nothing, for comparisons; `in_order` runs the nodes as they are listed."""
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3
    # Left to itself, it takes every core of the machine and pins a thread to each.
    options.intra_op_num_threads = usable_cores(threads)
    # Idle workers would otherwise spin on the cores that letterbox and NMS need.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    if literal:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    if in_order:
        options.execution_order = onnxruntime.ExecutionOrder.PRIORITY_BASED
    content = model if isinstance(model, bytes) else model.SerializeToString()
    try:
        session = onnxruntime.InferenceSession(content, options, [provider], enable_fallback=False)
    except Exception as error:  # its errors share no narrower base class
        raise ModelError(f"{origin}: ONNX Runtime cannot load it: {error}") from error
    session.disable_fallback()  # older releases ignore the argument
    return session
