"""Tell what a model or a dataset is."""

from typing import TYPE_CHECKING

from yoloship.artefact.manifest import Size
from yoloship.artefact.options import ModelOptions
from yoloship.data.load import looks_like_dataset
from yoloship.errors import YoloshipError
from yoloship.files import PathLike
from yoloship.workflows.inspect_model import ModelReport, inspect_model

if TYPE_CHECKING:
    from yoloship.workflows.inspect_data import DataReport


def inspect(
    source: PathLike,
    *,
    size: Size | None = None,
    cfg: PathLike | None = None,
    names: PathLike | None = None,
    anchors: PathLike | None = None,
    manifest: PathLike | None = None,
    layers: bool = False,
    images: PathLike | None = None,
    out: PathLike | None = None,
) -> "ModelReport | DataReport":
    """A report with `to_dict()` and `str()`. `images` and `out` are for datasets."""
    if not looks_like_dataset(source):
        _refuse(source, "a model", images=images, out=out)
        return inspect_model(source, ModelOptions(size, cfg, names, anchors, manifest), layers)
    from yoloship.workflows.inspect_data import inspect_data

    for_models = {"cfg": cfg, "names": names, "anchors": anchors, "manifest": manifest}
    _refuse(source, "a dataset", **for_models, layers=layers)
    return inspect_data(source, images, size=size, out=out)


def _refuse(source: PathLike, kind: str, **options: object) -> None:
    for option, value in options.items():
        if value:
            raise YoloshipError(f"{source}: --{option} does not apply to {kind}.")
