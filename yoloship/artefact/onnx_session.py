"""Evaluate any ONNX graph with ONNX Runtime."""

import os

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # it is on unless this precedes the import

from typing import Any

import onnx

from yoloship.errors import ModelError
from yoloship.extras import explain_missing_extras

with explain_missing_extras():
    import onnxruntime


def open_session(
    proto: onnx.ModelProto,
    origin: object,
    provider: Any = "CPUExecutionProvider",
    *,
    literal: bool = False,
    in_order: bool = False,
) -> Any:
    """`literal` fuses nothing, for comparisons; `in_order` runs the nodes as they are listed."""
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3
    # Idle workers would otherwise spin on the cores that letterbox and NMS need.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    if literal:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    if in_order:
        options.execution_order = onnxruntime.ExecutionOrder.PRIORITY_BASED
    try:
        session = onnxruntime.InferenceSession(
            proto.SerializeToString(), options, [provider], enable_fallback=False
        )
    except Exception as error:  # its errors share no narrower base class
        raise ModelError(f"{origin}: ONNX Runtime cannot load it: {error}") from error
    session.disable_fallback()  # older releases ignore the argument
    return session
