"""Training steps on a real device, without validation and so without the COCO-metrics package."""

import pytest
import torch

from yoloship.artefact.manifest import Canvas
from yoloship.data.load import open_dataset
from yoloship.model.architectures import build_model
from yoloship.train.batches import Batches, Sources
from yoloship.train.processes import join_team
from yoloship.train.recipe import Recipe, adapted
from yoloship.train.trainer import Trainer

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize(
    ("precision", "optimizer"),
    [("auto", "muon"), ("fp16", "muon"), ("fp32", "adamw"), ("fp16", "sgd")],
)
def test_mixed_precision_learns_across_a_resume(shapes, precision, optimizer):
    split = open_dataset(shapes).split("train")
    model = build_model("yolov7-tiny", split.names, canvas=Canvas(64, 64), width=0.25)
    recipe = Recipe(precision=precision, optimizer=optimizer, mosaic=0.0)
    recipe = adapted(recipe, 12, 4, 12, 120, fine_tuning=False)
    sources = Sources(split.samples, model.manifest)
    batches, losses = Batches(sources, model.manifest, recipe, batch=12, epochs=120, seed=0), []
    with join_team("cuda") as team:
        trainer = Trainer(model, recipe, team, batch=12, per_epoch=1, steps=120)
        for batch in batches.stream(0, workers=2, pin=True):
            losses.append(trainer.learn(batch))
            if trainer.step == 60:
                state, model = trainer.state(), trainer.averaged_model()
                trainer = Trainer(model, recipe, team, batch=12, per_epoch=1, steps=120)
                trainer.restore(*state)
    box = torch.stack(losses)[:, 0]
    assert (box.is_cuda, box.dtype) == (True, torch.float32)
    assert box[-10:].mean() < 0.7 * box[:10].mean()
    assert trainer.average.updates >= 110
