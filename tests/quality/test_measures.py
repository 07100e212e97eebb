"""Each estimate beside the score that labels give, where the labels follow a known law."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.metrics import f1_score, jaccard_score
from torch.nn import functional as F

from densenas.graph.nested import tensors
from densenas.quality.boxes import Boxes
from densenas.quality.judge import Judge


def judged(original, candidate, outputs=None, batch=256, inputs=lambda rows: {}):
    rows = torch.arange(len(original)).split(batch)
    batches = [{"rows": own.float(), **inputs(own)} for own in rows]
    judge = Judge(lambda own: original[own["rows"].long()], batches, outputs)
    return judge(lambda own: candidate[own["rows"].long()])


def labels_of(logits):
    return torch.distributions.Categorical(logits=logits).sample()


def noisy(x, size):
    return x + size * torch.randn_like(x)


def test_accuracy_is_estimated_far_better_than_by_disagreement():
    logits = 9 * torch.randn(20000, 3)
    ours, labels = noisy(logits, 1.0), labels_of(logits)
    true = float(
        (logits.argmax(1) == labels).float().mean() - (ours.argmax(1) == labels).float().mean()
    )
    found = judged(logits, ours, "classes", 4096)
    assert found.drop == pytest.approx(true, rel=0.25)
    assert found.agreement == pytest.approx(
        float((ours.argmax(1) == logits.argmax(1)).float().mean())
    )
    assert 1 - found.agreement > 2 * true


def test_the_interval_holds_the_drop_on_all_the_data_nine_times_in_ten():
    logits = 4 * torch.randn(60 * 200, 5)
    ours = noisy(logits, 0.8)
    whole = Judge(lambda rows: logits[rows], [torch.arange(len(logits))], "classes")
    drop = whole(lambda rows: ours[rows]).drop
    parts = [
        Judge(lambda rows: logits[rows], [rows], whole.measure)(lambda rows: ours[rows])
        for rows in whole.batches[0].split(200)
    ]
    assert 0.78 <= sum(own.low <= drop <= own.high for own in parts) / len(parts) < 1
    first = parts[0]
    assert first.samples_needed(first.high) == pytest.approx(200, abs=1)
    assert first.samples_needed((first.drop + first.high) / 2) == pytest.approx(800, abs=1)


def test_few_samples_that_show_no_change_of_answer_prove_little():
    logits = torch.tensor([9.0, 0]) + 0.3 * torch.randn(64, 2)
    moved, same = (judged(logits, ours, "classes") for ours in (noisy(logits, 0.5), logits))
    assert moved.drop == same.high == 0
    assert 0.01 < moved.high < 3 / 64


@pytest.mark.parametrize("pixels", [False, True])
def test_a_rare_tag_counts_as_much_as_the_background(pixels):
    logits = 3 * torch.randn(64, 400, 4) + torch.tensor([10.0, 0, 0, 0])
    ours, labels = noisy(logits, 1.2), labels_of(logits).flatten()
    score = jaccard_score if pixels else f1_score
    before, after = (score(labels, x.argmax(2).flatten(), average="macro") for x in (logits, ours))
    shaped = [x.mT.unflatten(2, (20, 20)) if pixels else x for x in (logits, ours)]
    found = judged(*shaped, "tags")
    assert found.drop == pytest.approx(before - after, rel=0.35)
    assert found.drop > 3 * judged(*shaped, "classes").drop


def test_embeddings_lose_their_cosine_and_not_their_length():
    vectors = torch.randn(200, 32)
    ours = noisy(vectors, 0.1)
    found = judged(vectors, 3 * ours, "embeddings")
    assert 1 - found.drop == pytest.approx(float(F.cosine_similarity(vectors, ours).mean()))
    assert 0.6 < found.agreement < 1
    assert not found.ruined
    assert judged(vectors, noisy(vectors, 1.5), "embeddings").ruined


@pytest.mark.parametrize("has_text", [True, False])
def test_perplexity_is_that_of_the_text_or_else_the_expected_one(has_text):
    logits = 5 * torch.randn(32, 64, 600)
    ours, ids = noisy(logits, 0.4), labels_of(logits).roll(1, dims=1)
    inputs = (lambda rows: {"input_ids": ids[rows]}) if has_text else (lambda rows: {})
    targets = ids[:, 1:] if has_text else logits[:, :-1].softmax(2).mT
    before, after = (F.cross_entropy(x[:, :-1].mT, targets) for x in (logits, ours))
    found = judged(logits, ours, "next-token", 8, inputs)
    assert found.drop == pytest.approx(math.expm1(after - before), rel=1e-3 if has_text else 0.03)


def test_what_is_kept_does_not_grow_with_the_vocabulary():
    def kept_bytes(vocabulary):
        judge = Judge(lambda _: torch.randn(2, 16, vocabulary), [0, 1], "next-token")
        return sum(x.untyped_storage().nbytes() for x in tensors(vars(judge)).values())

    assert kept_bytes(30000) <= 1.01 * kept_bytes(1000)


def test_a_small_column_counts_by_its_own_spread():
    values = torch.tensor([300.0, 3]) + torch.tensor([50, 0.3]) * torch.randn(2000, 2)
    found = judged(values, values + 0.15 * torch.randn_like(values))
    assert found.drop == pytest.approx(0.5, rel=0.1)
    assert found.ruined
    assert "column, 1" in str(found)
    assert found.error < 0.01


def test_a_second_output_is_not_lost_behind_the_first():
    output = {"logits": torch.randn(64, 5), "size": torch.randn(64, 2)}
    judge = Judge(lambda _: output, [0])
    found = judge(lambda _: output | {"size": 0 * output["size"]})
    assert (judge.measure.name, found.ruined) == ("classes", True)
    assert "'size'" in str(found)


def test_a_model_that_samples_on_apples_gpu_is_judged_on_the_same_draws(monkeypatch):
    gpu = torch.Generator()
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: False)
    monkeypatch.setattr(torch.mps, "device_count", lambda: 1)
    monkeypatch.setattr(torch.mps, "manual_seed", gpu.manual_seed)
    monkeypatch.setattr(torch.mps, "get_rng_state", lambda _: gpu.get_state())
    monkeypatch.setattr(torch.mps, "set_rng_state", lambda state, _: gpu.set_state(state))

    def sampled(_):
        return torch.randn(16, 3, generator=gpu)

    assert Judge(sampled, [0])(sampled).drop == 0


@pytest.mark.parametrize("spoil", [lambda x: x[:, :2], lambda x: x * torch.nan, lambda x: x / 0])
def test_a_broken_candidate_is_ruined(spoil):
    x = torch.randn(16, 4)
    found = judged(x, spoil(x), "classes")
    assert (found.loss, found.drop, found.ruined) == (math.inf, math.inf, True)


def test_psnr_is_estimated_from_the_originals_error_one_scale_down():
    frequencies = torch.fft.fftfreq(256)[:, None].hypot(torch.fft.rfftfreq(256)).clamp_min(0.01)
    truth = torch.fft.irfft2(torch.fft.rfft2(torch.randn(4, 1, 256, 256)) / frequencies**1.2)
    truth = (0.5 + 0.15 * truth / truth.std()).expand(-1, 3, -1, -1)
    small = F.interpolate(truth, scale_factor=0.5, mode="bicubic", antialias=True)
    enlarge = torch.nn.Upsample(scale_factor=2, mode="bicubic")
    ours = enlarge(small) + 0.01 * torch.randn(4, 1, 256, 256)
    before, after = ((x - truth).square().mean((1, 2, 3)) for x in (enlarge(small), ours))
    true = float(10 * (after / before).log10().mean())
    # Photographs have less fine detail than this noise, so the estimate errs on the safe side.
    assert true < Judge(enlarge, [small])(lambda _: ours).drop < 2.5 * true


def yolo_rows(pictures=16):
    """Ten objects a picture, each seen by three anchors, among many that see nothing."""
    boxes = torch.cat(
        [300 * torch.rand(pictures, 200, 2), 20 + 40 * torch.rand(pictures, 200, 2)], 2
    )
    objectness, classes = torch.full((pictures, 200, 1), 1e-4), 0.05 * torch.rand(pictures, 200, 6)
    classes.scatter_(2, torch.randint(6, (pictures, 200, 1)), 0.95)
    boxes[:, :30] = noisy(boxes[:, :10].repeat(1, 3, 1), 0.3)
    classes[:, :30] = classes[:, :10].repeat(1, 3, 1)
    objectness[:, :30] = 0.3 + 0.6 * torch.rand(pictures, 30, 1)
    return torch.cat([boxes, objectness, classes], 2)


def as_v8(rows):
    return torch.cat([rows[..., :4], rows[..., 4:5] * rows[..., 5:]], 2).mT, [rows[:, None] * 9]


def as_detr(rows):
    rows = torch.cat([rows[:, :10], rows[:, 30:70]], 1)
    scores = rows[..., 4:5] * rows[..., 5:] / rows[..., 5:].sum(2, keepdim=True)
    logits = torch.cat([scores, 1 - rows[..., 4:5]], 2).log() + 5
    return {"logits": logits, "pred_boxes": rows[..., :4] / 320}


def as_lists(rows):
    return [
        {
            "boxes": torch.cat([x[:, :2] - x[:, 2:4] / 2, x[:, :2] + x[:, 2:4] / 2], 1),
            "labels": x[:, 5:].argmax(1),
            "scores": x[:, 4],
        }
        for x in (own[own[:, 4] > 0.05] for own in rows[:, :10])
    ]


def as_six_columns(rows):
    return [torch.column_stack([x["boxes"], x["scores"], x["labels"]]) for x in as_lists(rows)]


@pytest.mark.parametrize("form", [lambda rows: rows, as_v8, as_detr, as_lists, as_six_columns])
def test_a_detector_is_judged_by_its_objects_in_any_form(form):
    rows = yolo_rows()
    judge = Judge(lambda _: form(rows), [0])
    background, nudged, moved, blind = (rows.clone() for _ in range(4))
    background[:, 30:, :4] += 50
    nudged[..., :2] += 0.3
    moved[..., :2] += 6
    blind[:, :30:2, 4] = 1e-4
    found = [judge(lambda _, x=x: form(x)) for x in (background, nudged, moved, blind)]
    assert judge.measure.name == "detections"
    assert found[0].drop == 0
    assert [own.ruined for own in found] == [False, False, True, True]
    assert found[0].loss < found[1].loss < 0.1 * min(found[2].loss, found[3].loss)
    assert found[3].agreement == pytest.approx(0.5, abs=0.03)


@settings(max_examples=25, deadline=None, derandomize=True)
@given(st.integers(0, 30), st.integers(0, 2**31))
def test_suppression_is_the_greedy_one(count, seed):
    torch.manual_seed(seed)
    corners = torch.rand(count, 2) * 4
    boxes = Boxes(
        torch.cat([corners, corners + 5], 1), torch.rand(count), torch.randint(2, (count,))
    )
    boxes, kept = boxes.best(count, 0), []
    for at, (corner, label) in enumerate(zip(boxes.corners[:, :2], boxes.labels, strict=True)):
        shared = (5 - (boxes.corners[kept, :2] - corner).abs()).prod(1)
        if not ((shared / (50 - shared) > 0.5) & (boxes.labels[kept] == label)).any():
            kept.append(at)
    assert torch.equal(boxes.suppressed(0.5).scores, boxes.scores[kept])


CURVED = {
    "classes": lambda: 2 * torch.randn(4, 6),
    "tags": lambda: 2 * torch.randn(4, 3, 5, 5),
    "embeddings": lambda: torch.randn(4, 5, 8),
    "next-token": lambda: 2 * torch.randn(4, 5, 9),
    "values": lambda: torch.randn(12, 3) * torch.tensor([1, 10, 100]),
    "detections": lambda: yolo_rows(2),
}


@pytest.mark.parametrize("kind", CURVED)
def test_the_noise_has_the_curvature_of_the_loss(kind):
    x = CURVED[kind]()
    objective, step = Judge(lambda _: x, [0], kind).measure, 0.003 * x * torch.randn_like(x)
    loss = len(x) * objective.loss(x + step, {(): x}, 0)
    x.requires_grad_()
    slopes = [(torch.autograd.grad(objective.noise(x, 0), x)[0] * step).sum() for _ in range(300)]
    assert float(torch.stack(slopes).square().mean()) == pytest.approx(float(loss), rel=0.25)
