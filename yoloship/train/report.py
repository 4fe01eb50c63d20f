"""The tables and pictures that a run leaves in its folder."""

import csv
import io
import json
from collections.abc import Iterator, Sequence
from pathlib import Path

import msgspec
import numpy as np
import yaml
from matplotlib import rc_context
from matplotlib.figure import Figure

from yoloship.data.metrics import RECALLS, Metrics, cap_notes
from yoloship.data.records import Split
from yoloship.data.sheet import contact_sheet
from yoloship.files import staged, write_atomically
from yoloship.media.draw import save_picture
from yoloship.runtime.detections import Detections
from yoloship.runtime.images import Pixels, load_image
from yoloship.text import table
from yoloship.train import folder
from yoloship.train.batches import Batch
from yoloship.train.folder import Epoch, RunRecord
from yoloship.train.validate import Validation

MAX_TILES = 9
MAX_LEGEND = 20  # classes; more are drawn grey, without names
MAX_MATRIX = 40  # classes in the confusion picture: the commonest


def write_log(out: Path, record: RunRecord) -> None:
    text = io.StringIO()
    rows = [msgspec.structs.astuple(row) for row in record.history]
    cells = [[f"{value:.6g}" if value is not None else "" for value in row] for row in rows]
    csv.writer(text, lineterminator="\n").writerows([Epoch.__struct_fields__, *cells])
    write_atomically(out / folder.METRICS, text.getvalue().encode())
    recipe = yaml.safe_dump(msgspec.to_builtins(record.plan.recipe), sort_keys=False)
    write_atomically(out / folder.RECIPE, recipe.encode())


def write_results(
    out: Path, record: RunRecord, best: Validation, split: Split, first_batch: Batch
) -> None:
    """`best` is the validation of the best checkpoint on `split`."""
    assert record.best is not None
    metrics = best.metrics
    results = {"best_epoch": record.best.epoch, **metrics.to_dict()}
    write_atomically(out / folder.RESULTS, json.dumps(results, indent=1).encode())
    with rc_context({"text.parse_math": False}):  # class names are text, whatever they hold
        _save(_curves(record.history), out / folder.CURVES)
        _save(_pr_curves(metrics), out / folder.PR_CURVES)
        _save(_confusion(metrics), out / folder.CONFUSION)
    predictions = (
        (load_image(split.samples[index].path), found[found.score > metrics.best_f1.conf])
        for index, found in best.examples.items()
    )
    save_picture(contact_sheet(predictions, scores=True), out / folder.PREDICTIONS)
    labelled = contact_sheet(_labelled(first_batch, split.names), scores=False)
    save_picture(labelled, out / folder.FIRST_BATCH)


def class_table(metrics: Metrics) -> str:
    rows = [(row.name, row.objects, row.ap, row.ap50) for row in metrics.per_class if row.objects]
    text = table(["class", "objects", "AP", "AP50"], rows)
    return "\n".join([text, *cap_notes(metrics.detection_cap)])


def _curves(history: Sequence[Epoch]) -> Figure:
    figure = Figure((11, 4), layout="constrained")
    losses, accuracy = figure.subplots(1, 2)
    panels = (
        (losses, "Training loss", ("box_loss", "objectness_loss", "class_loss"), history),
        (accuracy, "Validation", ("ap", "ap50", "ap75"), [r for r in history if r.ap is not None]),
    )
    for axes, title, fields, rows in panels:
        for field in fields:
            label = field.removesuffix("_loss") if axes is losses else field.upper()
            values = [getattr(row, field) for row in rows]
            axes.plot([row.epoch for row in rows], values, ".-", label=label)
        axes.set(title=title, xlabel="Epoch", ylim=(0, None if axes is losses else 1))
        axes.locator_params("x", integer=True)
        axes.grid(alpha=0.3)
        axes.legend()
    return figure


def _pr_curves(metrics: Metrics) -> Figure:
    figure = Figure((8, 5), layout="constrained")
    axes, curves = figure.subplots(), metrics.pr_curves
    lines, labels = [], []
    for number, (name, curve) in enumerate(curves.items()):
        if len(curves) > MAX_LEGEND:
            axes.plot(RECALLS, curve, color="0.8", linewidth=0.6)
        else:
            lines += axes.plot(RECALLS, curve, "-" if number < 10 else "--", linewidth=1)
            labels.append(f"{name[:30]} {curve.mean():.3f}")
    if curves:
        lines += axes.plot(RECALLS, np.mean(list(curves.values()), 0), "k", linewidth=2.5)
        labels.append(f"all classes {metrics.ap50:.3f}")
    axes.set(title="Precision and recall at IoU 0.5", xlabel="Recall", ylabel="Precision")
    axes.set(xlim=(0, 1), ylim=(0, 1.02))
    axes.grid(alpha=0.3)
    figure.legend(lines, labels, loc="outside right upper", title="AP50", fontsize="small")
    return figure


def _confusion(metrics: Metrics) -> Figure:
    commonest = np.argsort(-metrics.confusion[:-1].sum(1), kind="stable")[:MAX_MATRIX]
    shown = [*np.sort(commonest), len(metrics.names)]
    counts = metrics.confusion[np.ix_(shown, shown)]
    shares = counts / metrics.confusion[shown].sum(1, keepdims=True).clip(1)
    names = [(*metrics.names, "background")[index][:30] for index in shown]
    figure = Figure((4 + 0.3 * len(shown),) * 2, layout="constrained")
    axes = figure.subplots()
    axes.imshow(shares, cmap="Blues", vmin=0, vmax=1)
    for row, column in np.argwhere(counts):
        colour = "white" if shares[row, column] > 0.6 else "black"
        axes.text(column, row, counts[row, column], ha="center", va="center", color=colour, size=8)
    axes.set_xticks(range(len(names)), names, rotation=90)
    axes.set_yticks(range(len(names)), names)
    axes.set(title=f"Confidence over {metrics.best_f1.conf:.2f}", xlabel="Detected", ylabel="True")
    return figure


def _save(figure: Figure, path: Path) -> None:
    with staged(path) as temporary:
        figure.savefig(temporary, dpi=100)


def _labelled(batch: Batch, names: tuple[str, ...]) -> Iterator[tuple[Pixels, Detections]]:
    for number, image in enumerate(batch.images[:MAX_TILES].numpy()):
        rows, size = batch.targets[batch.targets[:, 0] == number], image.shape[1::-1]
        xyxy = np.hstack([rows[:, 2:4] - rows[:, 4:] / 2, rows[:, 2:4] + rows[:, 4:] / 2]) * (
            size * 2
        )
        labels = Detections(
            xyxy, np.ones_like(rows[:, 0]), rows[:, 1].astype(np.int32), names, *size
        )
        yield image[..., ::-1], labels
