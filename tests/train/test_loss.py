from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode

from benchmarks.loss import LEVELS, SETTINGS, random_case
from benchmarks.loss_loop import looped_loss
from yoloship.artefact.manifest import Canvas, Level, Manifest
from yoloship.runtime.decode import decode_all
from yoloship.train import simota
from yoloship.train.boxes import decode_boxes
from yoloship.train.loss import DetectionLoss

REFERENCES = [
    "ota_basic",
    "ota_no_targets",
    "ota_one_class",
    "ota_rect",
    "ota_bubbliiiing",
    "plain",
    "ota_aux",
    "yolov3",
]
KINDS = {"ota": "simota", "aux": "simota", "plain": "plain", "yolov3": "yolov3"}
VARIANTS = {
    "simota": SETTINGS,
    "plain": replace(SETTINGS, kind="plain", label_smoothing=0.1, class_positive_weight=2.0),
    "yolov3": replace(SETTINGS, kind="yolov3", focal_gamma=1.5),
    "positives": replace(SETTINGS, normalise="positives", match_all=True),
}
variants = pytest.mark.parametrize("settings", VARIANTS.values(), ids=VARIANTS)


def terms_and_gradients(loss, maps, targets):
    terms = loss(maps, targets)
    return [terms.detach(), *torch.autograd.grad(terms.sum(), maps)]


def sorted_rows(rows):
    return sorted(map(tuple, np.asarray(rows).tolist()))


@pytest.mark.parametrize("name", REFERENCES)
def test_assignment_loss_and_gradients_equal_the_reference(shared, name):
    file = np.load(shared / "reference" / "loss" / f"{name}.npz")
    kind, count = str(file["kind"]), len(file["strides"])
    decode = (1.0, "exp") if kind == "yolov3" else (2.0, "squared")
    levels = [
        Level(int(stride), tuple(map(tuple, anchors.tolist())), *decode)
        for stride, anchors in zip(file["strides"], file["anchors"], strict=True)
    ]
    settings = replace(
        SETTINGS,
        gains=tuple(file["gains"]),
        balance=tuple(file["balance"]),
        kind=KINDS[kind],
        top=int(file["top_q"]),
        anchor_ratio=float(file["anchor_t"]),
        train_classes=int(file["num_classes"]) > 1,
        label_smoothing=float(file["label_smoothing"]),
        class_positive_weight=float(file["cls_pw"]),
        objectness_positive_weight=float(file["obj_pw"]),
    )
    suffixes = ["", "_aux"] if kind == "aux" else [""]
    keys = [f"{suffix}_{level}" for suffix in suffixes for level in range(count)]
    maps = [torch.tensor(file[f"raw{key}"], requires_grad=True) for key in keys]
    loss, targets = DetectionLoss(levels, settings), file["targets"].astype(np.float32)

    for suffix, head in zip(suffixes, loss.heads(maps, targets), strict=True):
        entries = head.candidates.slots[:, head.candidates.slot].T
        assigned = np.column_stack([entries, head.matches.target])[head.matches.positive.numpy()]
        assert sorted_rows(assigned) == sorted_rows(file[f"assign{suffix}"])
        if settings.kind == "simota":
            assert sorted_rows(entries) == sorted_rows(file[f"candidates{suffix}"])
            assert head.matches.quota.tolist() == file[f"dynamic_k{suffix}"].tolist()
        for level, target in enumerate(head.objectness_targets):
            np.testing.assert_allclose(target, file[f"obj_target{suffix}_{level}"], 0, 1e-5)

    terms, *gradients = terms_and_gradients(loss, maps, targets)
    np.testing.assert_allclose([*terms, terms.sum()], file["loss"], rtol=1e-5)
    np.testing.assert_allclose(terms.sum() * file["total_scale"].item(), file["total"], rtol=1e-5)
    for key, gradient in zip(keys, gradients, strict=True):
        ours = gradient.unflatten(1, (3, -1)).numpy() * file["total_scale"]
        theirs = file[f"grad{key}"].reshape(ours.shape)
        for fields in (slice(0, 4), slice(4, 5), slice(5, None)):
            error = np.abs(ours - theirs)[:, :, fields].max()
            assert error <= 1e-5 * np.abs(theirs[:, :, fields]).max()


@pytest.mark.parametrize("seed", range(6))
def test_batched_loss_equals_a_loop_over_images_on_wide_and_tall_canvases(seed):
    width, height = [(192, 96), (96, 224)][seed % 2]
    maps, targets = random_case([7, 0, 30, 1], width, height, 5, seed)
    targets = np.random.default_rng(seed).permutation(targets)

    def slow(maps, targets):
        return looped_loss(maps, torch.from_numpy(targets), LEVELS, SETTINGS)

    ours = terms_and_gradients(DetectionLoss(LEVELS, SETTINGS), maps, targets)
    torch.testing.assert_close(ours, terms_and_gradients(slow, maps, targets), rtol=1e-4, atol=1e-8)


def test_assignment_is_the_same_in_blocks_of_any_size(monkeypatch):
    maps, targets = random_case([40, 3, 12], 128, 128, 4)
    loss = DetectionLoss(LEVELS, SETTINGS)
    whole = loss.heads(maps, targets)[0].matches
    monkeypatch.setattr(simota, "MAX_PAIRS", 500)
    torch.testing.assert_close(loss.heads(maps, targets)[0].matches, whole, rtol=0, atol=0)


class Operations(TorchDispatchMode):
    """Records the operators that run, the largest tensor that they make, and all their values."""

    def __init__(self):
        super().__init__()
        self.names, self.largest, self.values = [], 0, 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        self.names.append(str(function))
        if isinstance(result, torch.Tensor):
            self.largest = max(self.largest, result.numel())
            self.values += result.numel()
        return result


def test_an_image_with_2000_objects_trains_in_bounded_memory():
    maps, targets = random_case([2000, 1], 384, 384, 80)
    targets[:, 4:] = targets[:, 4:].clip(0.02, 0.04)
    maps = [(raw.detach() / 4 - 1).requires_grad_() for raw in maps]  # as even as a new head's
    loss = DetectionLoss(LEVELS, SETTINGS)
    with Operations() as seen:
        (head,) = loss.heads(maps, targets)
        head.terms.sum().backward()
    assert seen.largest <= 5 * simota.MAX_PAIRS < 2000 * len(head.candidates.slot)
    assert len(head.matches.target[head.matches.positive].unique()) > 1000
    assert all(raw.grad.isfinite().all() for raw in maps)


@pytest.mark.parametrize("classes", [1, 7, 80])
@pytest.mark.parametrize("top", [1, 10, 20])
@pytest.mark.parametrize("logits", ["random", "tied", "saturated", "specks"])
def test_comparing_neighbours_assigns_exactly_as_comparing_every_pair(
    monkeypatch, classes, top, logits
):
    maps, targets = random_case([300, 0, 1, 70], 256, 160, classes, seed=classes + top)
    targets[:200, 4:] /= 4
    targets[100:130] = targets[100]  # more entries in a slot than any quota
    targets = np.random.default_rng(0).permutation(targets)
    maps = [raw.detach() * {"tied": 0, "saturated": 60}.get(logits, 1) for raw in maps]
    if logits == "specks":  # many targets then overlap no prediction at all
        for raw in maps:
            raw.unflatten(1, (3, -1))[:, :, 2:4] -= 6
    loss = DetectionLoss(LEVELS, replace(SETTINGS, top=top))

    def assigned(crowded_pairs):
        monkeypatch.setattr(simota, "CROWDED_PAIRS", crowded_pairs)
        return [
            head.matches for head in loss.heads(maps + maps, targets) + loss.heads(maps, targets)
        ]

    monkeypatch.setattr(simota, "MAX_PAIRS", 50_000)
    every_pair = assigned(1 << 60)
    for crowded_pairs in (0, 200_000):
        torch.testing.assert_close(assigned(crowded_pairs), every_pair, rtol=0, atol=0)


def test_the_work_of_assignment_grows_with_the_boxes_and_not_with_their_square():
    def work(boxes, side):
        maps, targets = random_case([boxes], side, side, 3)
        targets[:, 4:] = np.random.default_rng(0).uniform(8, 24, (boxes, 2)) / side
        with Operations() as seen, torch.no_grad():
            DetectionLoss(LEVELS, SETTINGS)([raw / 4 for raw in maps], targets)
        return seen.values

    # Four times the boxes make 16 times the pairs.
    assert work(2000, 640) < 5 * work(500, 320)
    assert work(8000, 320) < 5 * work(2000, 320)


def test_a_crowded_image_with_nan_outputs_gives_a_nan_loss_for_the_trainer_to_skip():
    maps, targets = random_case([400], 128, 128, 3)
    maps[0].data[:] = torch.nan
    assert DetectionLoss(LEVELS, SETTINGS)(maps, targets).sum().isnan()


def test_the_number_of_operations_does_not_grow_with_the_batch_and_none_reads_a_value():
    counts = []
    for images in (2, 12):
        maps, targets = random_case([5] * images, 96, 96, 3)
        with Operations() as seen:
            DetectionLoss(LEVELS, SETTINGS)(maps, targets).sum().backward()
        counts.append(len(seen.names))
        assert not [name for name in seen.names if "scalar_dense" in name or "nonzero" in name]
    assert counts[0] == counts[1]


@variants
def test_a_batch_without_targets_gives_the_objectness_term_alone(settings):
    maps, targets = random_case([0, 0], 64, 64, 3)
    terms, *gradients = terms_and_gradients(DetectionLoss(LEVELS, settings), maps, targets)
    assert terms[0] == terms[2] == 0 < terms[1]
    assert all(gradient.isfinite().all() for gradient in gradients)


@variants
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("logit", [-200.0, -18.0, 17.0, 200.0])
def test_saturated_logits_give_a_finite_fp32_loss(settings, dtype, logit):
    maps, targets = random_case([6], 64, 64, 3)
    maps = [torch.full_like(raw, logit, dtype=dtype).requires_grad_() for raw in maps]
    with torch.autocast("cpu", torch.bfloat16):
        results = terms_and_gradients(DetectionLoss(LEVELS, settings), maps, targets)
    assert results[0].dtype == torch.float32
    assert results[0][0] > 0
    assert all(result.isfinite().all() for result in results)


def test_tied_costs_go_to_the_earlier_target_and_the_earlier_entry():
    maps, _ = random_case([0], 64, 64, 2)
    maps = [torch.zeros_like(raw) for raw in maps[:1]]
    twins = np.array([[0, 1, 0.5625, 0.5625, 0.25, 0.25]] * 2, np.float32)  # mid-cell
    level = Level(8, ((8.0, 8.0),) * 3)
    (head,) = DetectionLoss([level], replace(SETTINGS, balance=(1,), top=2)).heads(maps, twins)
    assert head.matches.positive.tolist() == [True] + [False] * 5
    assert head.matches.target[0] == 0


def test_a_target_that_fits_no_anchor_takes_its_nearest():
    maps, _ = random_case([0], 64, 64, 2)
    speck = np.array([[0, 1, 0.4, 0.4, 0.02, 0.02]], np.float32)
    assert DetectionLoss(LEVELS, SETTINGS)(maps, speck)[0] == 0
    (head,) = DetectionLoss(LEVELS, VARIANTS["positives"]).heads(maps, speck)
    assert head.terms[0] > 0
    assert not head.candidates.slots[[0, 2]].any()  # the finest level's first anchor


@variants
def test_any_anchor_count_and_decode_fits_its_targets(settings):
    levels = [Level(8, ((9, 9), (14, 20)), 1.05, "exp"), Level(16, ((30, 30),) * 5, 2.0, "squared")]
    maps = [torch.zeros(1, 2 * 7, 8, 8), torch.zeros(1, 5 * 7, 4, 4)]
    maps[0][:, 2::7] = 100  # exp() of this width overflows float32
    maps = [raw.requires_grad_() for raw in maps]
    targets = np.array([[0, 1, 0.3, 0.3, 0.1, 0.12], [0, 0, 0.7, 0.6, 0.9, 0.8]], np.float32)
    loss = DetectionLoss(levels, replace(settings, balance=(1, 1)))
    assert all(part.isfinite().all() for part in terms_and_gradients(loss, maps, targets))
    maps[0].data.zero_()
    optimiser = torch.optim.Adam(maps, 0.05, eps=1e-12)
    first = loss(maps, targets)[0].item()
    for _ in range(40):
        optimiser.zero_grad()
        loss(maps, targets).sum().backward()
        optimiser.step()
    assert loss(maps, targets)[0] < first / 2


@pytest.mark.parametrize("rule", [(2.0, "squared"), (1.0, "exp"), (1.05, "exp")])
def test_training_decodes_boxes_as_the_runtime_does(rule):
    level = Level(8, ((12.0, 20.0),), *rule)
    manifest = Manifest(architecture="", names=("a",), levels=(level,), canvas=Canvas(8, 8))
    raw = np.random.default_rng(0).standard_normal((6, 1, 1), np.float32)
    ours = decode_boxes(torch.from_numpy(raw[:4, 0]), torch.tensor([[1.5], [2.5]]), level) * 8
    np.testing.assert_allclose(ours.T, decode_all([raw], manifest)[:, :4], rtol=1e-5)


def test_focal_loss_weights_each_element_by_how_wrong_it_is():
    maps, targets = random_case([0], 32, 32, 1)
    settings = replace(SETTINGS, gains=(1, 1, 1), balance=(1,), focal_gamma=2.0)
    logits = maps[0][:, 4::6]
    expected = (0.75 * logits.sigmoid() ** 2 * F.softplus(logits)).mean()
    torch.testing.assert_close(DetectionLoss(LEVELS[:1], settings)(maps[:1], targets)[1], expected)


@pytest.mark.gpu
@variants
@pytest.mark.parametrize("counts", [[20, 0, 7, 45], [0, 0], [2000]], ids=str)
@pytest.mark.parametrize("aux", [False, True], ids=["lead", "aux"])
def test_the_loss_on_cuda_equals_the_cpu_and_never_waits_for_the_device(settings, counts, aux):
    def case(device):
        maps, targets = random_case(counts, 320, 256, 6, device=device)
        return maps + (random_case(counts, 320, 256, 6, 1, device)[0] if aux else []), targets

    loss, on_gpu = DetectionLoss(LEVELS, settings), case("cuda")
    torch.cuda.set_sync_debug_mode("error")
    try:
        ours = terms_and_gradients(loss, *on_gpu)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    for found, expected in zip(ours, terms_and_gradients(loss, *case("cpu")), strict=True):
        assert (found.cpu() - expected).abs().max() <= 1e-4 * expected.abs().max()
