"""Deployment targets: a file for each program that loads our exports."""

from yoloship.export.targets.deepstream import DeepStream
from yoloship.export.targets.deployment import Deployment
from yoloship.export.targets.frigate import Frigate
from yoloship.export.targets.nms import Nms
from yoloship.export.targets.triton_server import TritonServer

# By --layout, or for a repository by --format.
DEPLOYMENTS: dict[str, Deployment] = {
    "nms": Nms(),
    "deepstream": DeepStream(),
    "frigate": Frigate(),
    "triton": TritonServer(),
}
