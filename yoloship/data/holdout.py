"""Choose the validation images of data that has none."""

import hashlib
from collections import defaultdict
from pathlib import Path

from yoloship.data.copies import copy_groups
from yoloship.data.records import Sample
from yoloship.errors import DataError

HELD_OUT_SHARE = 0.2
MAX_HELD_OUT = 5000


def hold_out(samples: list[Sample], seed: int, origin: Path, join_copies: bool) -> set[Path]:
    """Chosen by a hash of each name, so the choice survives a move and another format."""

    def rank(photo: str) -> bytes:
        return hashlib.sha256(f"{seed}/{photo}".encode(errors="replace")).digest()

    photos = list(map(_photo, samples))
    labelled = {p for p, s in zip(photos, samples, strict=True) if False in s.crowd.tolist()}
    share = min(HELD_OUT_SHARE, MAX_HELD_OUT / len(samples))
    chosen = set()
    for names, least in ((labelled, 1), (set(photos) - labelled, 0)):
        chosen.update(sorted(names, key=rank)[: max(least, round(share * len(names)))])
    # A copy goes where its original went. No other image moves.
    original = _original_photos(samples) if join_copies else {}
    distinct = {original.get(photo, photo) for photo in labelled}
    if len(distinct) < 2:
        copies = " (the others are copies of it)" if len(labelled) > 1 else ""
        raise DataError(f"{origin}: one labelled image{copies} is too few to hold any out.")
    if distinct <= chosen:
        chosen.remove(max(distinct, key=rank))
    elif not distinct & chosen:
        chosen.add(min(distinct, key=rank))
    return {s.path for p, s in zip(photos, samples, strict=True) if original.get(p, p) in chosen}


def _photo(sample: Sample) -> str:
    """Roboflow names its augmented copies PHOTO.rf.HASH; they must stay on one side."""
    return sample.path.stem.partition(".rf.")[0]


def _original_photos(samples: list[Sample]) -> dict[str, str]:
    """For each photo with a copy, the first name among all that copies link it to."""
    groups_of = defaultdict(list)
    for group in copy_groups(samples):
        photos = set(map(_photo, group))
        for photo in photos:
            groups_of[photo].append(photos)
    original: dict[str, str] = {}
    for first in sorted(groups_of):
        reached = [first]
        while reached:
            if (photo := reached.pop()) not in original:
                original[photo] = first
                for photos in groups_of[photo]:
                    reached += photos
                    photos.clear()  # so that a group is walked once
    return original
