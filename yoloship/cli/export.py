from pathlib import Path
from typing import Annotated, Any, Literal

from typer import Option

from yoloship.cli import options


@options.model_options(*options.OF_SOURCE)
def command(
    model: options.Model,
    format: Annotated[
        Literal["onnx", "trt", "triton", "checkpoint", "darknet"],
        Option(help="What to write. triton: a model repository that returns final boxes."),
    ] = "onnx",
    precision: Annotated[
        Literal["fp32", "fp16", "int8", "fp8"] | None,
        Option(help="Default: fp32 for ONNX, fp16 for an engine. int8 and fp8 need --data."),
    ] = None,
    batch: Annotated[
        str | None, Option(help="N or MIN:OPT:MAX. Default: 1; 1:4:8 for triton.")
    ] = None,
    layout: Annotated[
        Literal["heads", "decoded", "nms", "deepstream", "frigate"] | None,
        Option(help="Raw maps (default), a table of boxes, final boxes, or what that host reads."),
    ] = None,
    conf: Annotated[
        float | None, Option(help="For nms and triton: keep scores over this. Default: 0.25.")
    ] = None,
    iou: Annotated[
        float | None, Option(help="For nms and triton: the NMS threshold. Default: 0.45.")
    ] = None,
    max_detections: Annotated[
        int | None, Option(help="For nms and triton: rows in the outputs. Default: 100.")
    ] = None,
    data: Annotated[
        Path | None, Option(help="A dataset or a folder of images, for parity and calibration.")
    ] = None,
    images: options.Images = None,
    target: Annotated[
        Literal["cpu", "tensorrt"] | None,
        Option(help="What an int8 ONNX file is laid out for. Default: cpu."),
    ] = None,
    max_loss: Annotated[
        float | None, Option(help="The AP that int8 or fp8 may lose. Default: 0.01.")
    ] = None,
    out: Annotated[Path | None, Option(help="File or folder. Default: beside MODEL.")] = None,
    **model_options: Any,
) -> None:
    """Write ONNX, a TensorRT engine or a Triton repository, only if it gives the same boxes."""
    arguments = options.without(locals())
    from yoloship.export import export

    options.print_text(export(**arguments).path)
