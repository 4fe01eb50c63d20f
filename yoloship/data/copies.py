"""Find images that are the same file, byte for byte, under any name."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path

from yoloship.data.records import Sample
from yoloship.files import sha256_of


def copy_groups(samples: Iterable[Sample]) -> list[list[Sample]]:
    """Each set of two or more equal files. Only those whose signatures agree are read."""
    alike = defaultdict(list)
    for sample in samples:
        alike[sample.signature].append(sample)
    groups = []
    for suspects in alike.values():
        if len(suspects) > 1:
            links = defaultdict(list)
            for sample in suspects:
                status = sample.path.stat()
                links[status.st_dev, status.st_ino or sample.path].append(sample)
            equal: dict[str, list[Sample]] = defaultdict(list)
            for linked in links.values():
                equal[sha256_of(linked[0].path) if len(links) > 1 else ""] += linked
            groups += [group for group in equal.values() if len(group) > 1]
    return groups


def originals(samples: Sequence[Sample], others: Sequence[Sample]) -> dict[Path, Path]:
    """For each of `samples` that is among `others` too, its path there."""
    shared = Counter(s.signature for s in samples) & Counter(s.signature for s in others)
    theirs = {sample.path for sample in others if sample.signature in shared}
    found = {s.path: s.path for s in samples if s.signature in shared and s.path in theirs}
    rest = [s for s in samples if s.signature in shared and s.path not in found]
    wanted = {sample.signature for sample in rest}
    for group in copy_groups([*rest, *(s for s in others if s.signature in wanted)]):
        if original := next((s.path for s in group if s.path in theirs), None):
            found |= {s.path: original for s in group if s.path not in theirs}
    return found
