"""Match a model's classes to a dataset's."""

import logging
import re
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from yoloship.errors import DataError

SHOWN_NAMES = 12

logger = logging.getLogger(__name__)


def match_classes(model_names: Sequence[str], data_names: Sequence[str]) -> NDArray[np.int32]:
    """The data's class for each of the model's, or -1. Differences are logged."""
    model, data = [_plain(name) for name in model_names], [_plain(name) for name in data_names]
    by_index = np.arange(len(model), dtype=np.int32)
    if tuple(model_names) == tuple(data_names):
        return by_index
    index_of = dict(zip(data, range(len(data)), strict=True))
    exact = dict(zip(data_names, range(len(data)), strict=True))
    by_name = np.array(
        [exact.get(name, index_of.get(_plain(name), -1)) for name in model_names], np.int32
    )
    if len(model) == len(data):
        for side, names, other in (("model", model, data), ("data", data, model)):
            # Classes that really are called 0, 1, 2, such as digits, match by name.
            if names == [str(index) for index in by_index] and set(names) != set(other):
                logger.warning(f"The {side}'s classes are only numbered, so they match by index.")
                return by_index
        if 2 * (by_name == by_index).sum() > len(model):
            # Respelled classes keep their index; a name that moved is followed, never crossed.
            respelled = (by_name < 0) & ~np.isin(by_index, by_name)
            by_name[respelled] = by_index[respelled]
            if respelled.any():
                pairs = [f"{model_names[i]} = {data_names[i]}" for i in by_index[respelled]]
                logger.warning(f"Classes matched by index (model = data): {_listed(pairs)}.")
    if (by_name < 0).all():
        raise DataError(
            f"The model's classes ({_listed(model_names)}) and the data's ({_listed(data_names)}) "
            "have no name in common. If the model's names are wrong or missing, give --names."
        )
    if extra := [model_names[index] for index in by_index[by_name < 0]]:
        logger.warning(f"Not in the data, so their detections are left out: {_listed(extra)}.")
    if missing := [data_names[index] for index in np.setdiff1d(np.arange(len(data)), by_name)]:
        logger.warning(f"Not in the model, so their objects count as missed: {_listed(missing)}.")
    return by_name


def _plain(name: str) -> str:
    """`Potted_Plant`, `potted plant` and `pottedplant` are one name."""
    return re.sub(r"[\s_-]+", "", name).casefold()


def _listed(names: Sequence[str]) -> str:
    more = f" and {len(names) - SHOWN_NAMES} more" if len(names) > SHOWN_NAMES else ""
    return ", ".join(names[:SHOWN_NAMES]) + more
