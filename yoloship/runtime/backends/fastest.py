"""Backend `auto`: time the backends that can run a file, and remember the fastest."""

import logging
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress

from yoloship.cache import CacheFile
from yoloship.errors import DeviceError, ModelError
from yoloship.runtime import devices
from yoloship.runtime.detections import Settings
from yoloship.runtime.probe import disagree, structured_picture
from yoloship.runtime.runner import Runner, RunOptions
from yoloship.threads import usable_cores

MIN_ROUNDS, MAX_ROUNDS = 3, 20  # the first round warms up
SECONDS = 0.5  # after which MIN_ROUNDS are enough

log = logging.getLogger(__name__)


Openers = Mapping[str, Callable[[], Runner]]


def usable(openers: Openers) -> Iterator[Runner]:
    """The first is the reference: its errors stand, and a GPU that it takes has no rival."""
    first, *others = openers
    yield (reference := openers[first]())
    for name in others if reference.device == "cpu" else ():
        try:
            runner = openers[name]()
        except (DeviceError, ModelError) as error:
            log.debug("Backend %s is passed over: %s", name, error)
        except (ImportError, OSError) as error:
            log.warning("Backend %s is installed, but does not load: %s", name, error)
        else:
            yield runner


def open_fastest(openers: Openers, run: RunOptions, installations: object) -> Runner:
    gpus = run.device != "cpu" and devices.driver_version() and devices.gpus()
    machine = (
        devices.cpu_identity(),
        usable_cores(run.threads),
        gpus,
    )
    verdict = CacheFile("backends", [run.cache_key, run.device, machine, [*openers], installations])
    if run.cache_key and (name := verdict.read().decode()) in openers:
        with suppress(DeviceError, ImportError, OSError):  # `usable` then says why
            return openers[name]()
    reference, *others = usable(openers)
    runners = [reference]
    for runner in others:
        if disagree(runner, reference):
            names = runner.backend, reference.backend
            log.warning("Backend %s is passed over: its outputs are not those of %s.", *names)
        else:
            runners.append(runner)
    if not others:  # no verdict, since another may be usable next time
        return reference
    fastest = reference
    if len(runners) > 1:
        seconds = least_seconds(runners)
        times = (f"{r.backend} {1000 * s:.3g} ms" for r, s in zip(runners, seconds, strict=True))
        log.info("Timed here, once for this file: %s.", ", ".join(times))
        fastest = runners[seconds.index(min(seconds))]
    if run.cache_key:
        verdict.write(fastest.backend.encode())
    return fastest


def least_seconds(runners: Sequence[Runner]) -> list[float]:
    """Each one's best time for one image. They take turns, and other load can only add to it."""
    picture, nothing = structured_picture(runners[0].manifest.canvas), Settings(conf=1)
    least, end = [float("inf")] * len(runners), time.perf_counter() + SECONDS
    for done in range(MAX_ROUNDS):
        if done >= MIN_ROUNDS and time.perf_counter() > end:
            break
        for index, runner in enumerate(runners):
            least[index] = min(least[index], sum(runner.time_stages([picture], nothing).values()))
    return least
