"""Training: augmentation, assignment, losses and the loop."""

from typing import TYPE_CHECKING

from yoloship.extras import lazy_names

if TYPE_CHECKING:
    from yoloship.train.run import TrainResult, train

__all__ = ["TrainResult", "train"]

__getattr__ = lazy_names(TrainResult="yoloship.train.run", train="yoloship.train.run")
