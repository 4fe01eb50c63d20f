"""Write the inference benchmark's tables and chart."""

import importlib.metadata
import os
import platform
import re
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

from matplotlib.figure import Figure

from yoloship.files import staged, write_atomically
from yoloship.runtime.devices import Gpu

OURS = "yoloship"
LIBRARIES = (
    "torch",
    "onnxruntime",
    "onnxruntime-gpu",
    "openvino",
    "nncf",
    "tensorrt",
    "numba-cuda",
)


class Measurement(NamedTuple):
    model: str
    batch: int
    frame: str
    scene: str
    conf: float
    contender: str
    total_ms: float
    network_ms: float
    boxes: int
    agreement: float | None  # None for seeded weights, whose boxes are noise


def machine(gpu: Gpu | None) -> str:
    info = Path("/proc/cpuinfo").read_text(encoding="utf-8") if platform.system() == "Linux" else ""
    name = re.search(r"model name\s*: (.*)", info)
    flags = {"AVX2": "avx2", "AVX-512": "avx512f", "VNNI": "vnni", "bf16": "bf16", "AMX": "amx"}
    features = ", ".join(feature for feature, flag in flags.items() if flag in info)
    cores = len(os.sched_getaffinity(0)) if info else os.cpu_count()
    cpu = f"{cores} cores of {name[1] if name else platform.processor()} ({features})"
    installed = {package.name: package.version for package in importlib.metadata.distributions()}
    versions = ", ".join(
        f"{library} {installed[library]}" for library in LIBRARIES if library in installed
    )
    return f"{gpu.name + ', ' if gpu else ''}{cpu}; {versions}"


def write_report(
    results: list[Measurement],
    precision: dict[str, float],
    absent: dict[str, str],
    gpu: Gpu | None,
    out: Path,
) -> Path:
    kind = "gpu" if gpu else "cpu"
    names = list(dict.fromkeys(result.contender for result in results))
    by_case = [list(group) for _, group in groupby(results, lambda result: result[:5])]
    lines = [
        f"# Frame to boxes on the {kind.upper()}",
        "",
        "Written by `python -m benchmarks.inference`; [the method](../performance.md#method).",
        f"{machine(gpu)}.",
        "",
        f"![Milliseconds from a 1080p frame to boxes]({kind}.png)",
        "",
        "Median milliseconds for a batch; in brackets, the network alone. For trained weights, the",
        "agreement of the boxes with the FP32 model's follows. Speed-up is the fastest baseline's",
        "time over our fastest.",
        "",
        _row("Model", "Batch", "Frame", "Scene", "Conf", "Boxes", *names, "Speed-up"),
        _row(*["---"] * (7 + len(names))),
    ]
    for case in by_case:
        cells = {
            r.contender: f"**{r.total_ms:.2f}** ({r.network_ms:.2f})"
            + ("" if r.agreement is None else f" {r.agreement:.0%}")
            for r in case
        }
        ours, theirs = (
            min(r.total_ms for r in case if r.contender.startswith(OURS) == side)
            for side in (True, False)
        )
        lines.append(
            _row(
                *case[0][:5],
                case[0].boxes,
                *(cells.get(n, "") for n in names),
                f"{theirs / ours:.2f}x",
            )
        )
    if precision:
        lines += ["", f"AP of {results[-1].model}, with each box's best class:", ""]
        lines += [_row(*precision), _row(*["---"] * len(precision))]
        lines.append(_row(*(f"{ap:.4f}" for ap in precision.values())))
    if absent:
        lines += ["", "Not measured:", "", *(f"- {name}: {why}." for name, why in absent.items())]
    write_atomically(page := out / f"{kind}.md", "\n".join([*lines, ""]).encode())
    _chart(
        [next(cases) for _, cases in groupby(by_case, lambda case: case[0].model)],
        out / f"{kind}.png",
    )
    return page


def _row(*cells: object) -> str:
    return "| " + " | ".join(map(str, cells)) + " |"


def _chart(headlines: list[list[Measurement]], path: Path) -> None:
    figure = Figure(figsize=(3.6 * len(headlines) + 1.5, 3.2), layout="constrained")
    panels = figure.subplots(1, len(headlines), sharey=True, squeeze=False)[0]
    for axes, case in zip(panels, headlines, strict=True):
        colours = ["#d9480f" if r.contender.startswith(OURS) else "#868e96" for r in case]
        bars = axes.barh([r.contender for r in case], [r.total_ms for r in case], color=colours)
        axes.bar_label(bars, fmt="%.3g", padding=2)
        axes.set(title=case[0].model, xlabel="ms, 1080p frame to boxes", xmargin=0.18)
        axes.spines[["top", "right"]].set_visible(False)
    panels[0].invert_yaxis()
    with staged(path) as temporary:
        figure.savefig(temporary, dpi=110)
