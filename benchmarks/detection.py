"""YOLOv5n with its anchors, built from ultralytics' blocks, and COCO's mean average precision."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn
from torchvision.ops import batched_nms, box_convert, box_iou
from ultralytics.nn.modules import C3, SPPF, Concat, Conv

STRIDES, ANCHORS, COLUMNS = (8, 16, 32), 3, 85
THRESHOLDS = np.linspace(0.5, 0.95, 10)


class Detect(nn.Module):
    """Rows of centre and size in pixels, objectness, and the scores of 80 classes."""

    def __init__(self) -> None:
        super().__init__()
        self.m = nn.ModuleList(nn.Conv2d(8 * stride, ANCHORS * COLUMNS, 1) for stride in STRIDES)
        self.register_buffer("anchors", torch.ones(len(STRIDES), ANCHORS, 2))

    def forward(self, features: Sequence[Tensor]) -> Tensor:
        rows = []
        for level, (x, stride) in enumerate(zip(features, STRIDES, strict=True)):
            batch, _, height, width = x.shape
            raw = self.m[level](x).view(batch, ANCHORS, COLUMNS, height, width)
            xy, wh, scores = raw.permute(0, 1, 3, 4, 2).sigmoid().split((2, 2, COLUMNS - 4), -1)
            cell = torch.meshgrid(torch.arange(width), torch.arange(height), indexing="xy")
            xy = (2 * xy + torch.stack(cell, -1).to(xy) - 0.5) * stride
            wh = (2 * wh) ** 2 * (stride * self.anchors[level]).view(ANCHORS, 1, 1, 2)
            rows.append(torch.cat([xy, wh, scores], -1).view(batch, -1, COLUMNS))
        return torch.cat(rows, 1)


class YOLOv5n(nn.Module):
    JOINED = ((12, 6), (16, 4), (19, 14), (22, 10))
    """Each concatenation, and the earlier layer that it reads."""

    def __init__(self) -> None:
        super().__init__()
        layers = [Conv(3, 16, 6, 2, 2)]
        for width, depth in ((32, 1), (64, 2), (128, 3), (256, 1)):
            layers += [Conv(width // 2, width, 3, 2), C3(width, width, depth)]
        layers.append(SPPF(256, 256))
        layers[-1].cv1.act = nn.SiLU()  # Later versions of this block have none.
        for inputs, width in ((256, 128), (128, 64)):
            up = nn.Upsample(scale_factor=2.0)
            layers += [Conv(inputs, width), up, Concat(), C3(inputs, width, shortcut=False)]
        for width in (128, 256):
            down = Conv(width // 2, width // 2, 3, 2)
            layers += [down, Concat(), C3(width, width, shortcut=False)]
        self.model = nn.ModuleList([*layers, Detect()])
        for norm in self.modules():
            if isinstance(norm, nn.BatchNorm2d):
                norm.eps = 1e-3

    def forward(self, x: Tensor) -> Tensor:
        joined, made = dict(self.JOINED), []
        for number, layer in enumerate(self.model[:-1]):
            made.append(x := layer([x, made[joined[number]]] if number in joined else x))
        return self.model[-1]([made[17], made[20], made[23]])


def mean_average_precision(outputs: Sequence[Tensor], truths: Sequence[Tensor]) -> float:
    """In points, over overlaps of 0.5 to 0.95. A truth has rows of a class and two corners."""
    by_class = defaultdict(list)
    for rows, truth in zip(outputs, truths, strict=True):
        scores, classes = (rows[:, 4:5] * rows[:, 5:]).max(1)
        likely = scores > 0.001
        scores, classes = scores[likely], classes[likely]
        boxes = box_convert(rows[likely, :4], "cxcywh", "xyxy")
        best = batched_nms(boxes, scores, classes, 0.6)[:100]
        overlaps = box_iou(boxes[best], truth[:, 1:]) * (classes[best, None] == truth[:, 0])
        hits = np.stack([_matched(overlaps.numpy(), least) for least in THRESHOLDS], 1)
        for box, hit in zip(best, hits, strict=True):
            by_class[int(classes[box])].append((float(scores[box]), hit))
    averages = []
    for label, count in zip(*torch.cat(truths)[:, 0].unique(return_counts=True), strict=True):
        ranked = [hit for _, hit in sorted(by_class[int(label)], key=lambda found: -found[0])]
        right = np.cumsum(ranked or [np.zeros(len(THRESHOLDS))], 0)
        precision = right / np.arange(1, len(right) + 1)[:, None]
        reached = right / int(count) >= np.linspace(0, 1, 101)[:, None, None] - 1e-9
        averages.append((precision * reached).max(1).mean())
    return 100 * float(np.mean(averages))


def _matched(overlaps: np.ndarray, least: float) -> np.ndarray:
    """Which boxes, surest first, take a true box that no surer one took."""
    left, hits = overlaps.copy(), np.zeros(len(overlaps), bool)
    for box in np.flatnonzero(overlaps.max(1, initial=0) >= least):
        if left[box].max() >= least:
            hits[box], left[:, left[box].argmax()] = True, 0
    return hits
