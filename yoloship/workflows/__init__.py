"""Jobs that span packages. Each is the function behind the command of the same name."""

from typing import TYPE_CHECKING

from yoloship.extras import lazy_names

if TYPE_CHECKING:
    from yoloship.workflows.benchmark import bench
    from yoloship.workflows.demonstration import demo
    from yoloship.workflows.detection import detect
    from yoloship.workflows.diagnosis import doctor
    from yoloship.workflows.evaluate import eval
    from yoloship.workflows.inspection import inspect

__all__ = ["bench", "demo", "detect", "doctor", "eval", "inspect"]
__getattr__ = lazy_names(
    bench="yoloship.workflows.benchmark",
    demo="yoloship.workflows.demonstration",
    detect="yoloship.workflows.detection",
    doctor="yoloship.workflows.diagnosis",
    eval="yoloship.workflows.evaluate",
    inspect="yoloship.workflows.inspection",
)
