"""Trained networks that other people published, with samples to calibrate on and a test score.

DENSENAS_DATA names a folder with `imagenet/{train,test}` (224×224 pictures and `labels.csv`),
`sst2/{train,test}.tsv`, `train/DIV2K-small`, `test/Set14` and `weights/imdn-x4.safetensors`.
"""

import csv
import itertools
import os
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from safetensors.torch import load_file
from torch import nn

import densenas
from densenas.graph.running import placed_like
from densenas.tasks.sr.scoring.evaluation import ScoringSet

MEAN, DEVIATION = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]


@dataclass
class Published:
    model: nn.Module
    batches: list[Any]
    """Unlabelled training samples. `shrink` calibrates on 512, and its steps use all."""
    score: Callable[[nn.Module], float]
    """On the test set: accuracy in percent, or PSNR in dB."""
    last_layer: str


def data(*parts: str) -> Path:
    return Path(os.environ["DENSENAS_DATA"], *parts)


def rows(path: Path, **options: Any) -> list[dict[str, str]]:
    with path.open(encoding="utf-8") as file:
        return list(csv.DictReader(file, **options))


def batched(items: list[Any], size: int) -> list[list[Any]]:
    return [items[start : start + size] for start in range(0, len(items), size)]


@torch.no_grad()
def accuracy(logits: Callable[[Any], torch.Tensor], batches: list[tuple[Any, list[int]]]) -> float:
    hits = [logits(inputs).argmax(1).cpu() == torch.tensor(labels) for inputs, labels in batches]
    return 100 * float(torch.cat(hits).float().mean())


def classifier(name: str, last_layer: str) -> Published:
    import timm

    def pictures(split: str) -> list[tuple[torch.Tensor, list[int]]]:
        found = []
        for some in batched(rows(data("imagenet", split, "labels.csv")), 16):
            files = [Image.open(data("imagenet", split, row["file"])) for row in some]
            pixels = torch.tensor(np.stack([file.convert("RGB") for file in files]))
            x = (pixels.permute(0, 3, 1, 2) / 255 - MEAN) / DEVIATION
            found.append((x, [int(row["label"]) for row in some]))
        return found

    def score(model: nn.Module) -> float:
        return accuracy(lambda x: model.eval()(placed_like(model, x)), pictures("test"))

    model = timm.create_model(name, pretrained=True).eval()
    return Published(model, [x for x, _ in pictures("train")], score, last_layer)


def distilbert() -> Published:
    from transformers import AutoModelForSequenceClassification, AutoTokenizer

    name = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    encode = partial(
        AutoTokenizer.from_pretrained(name),
        padding=True,
        return_tensors="pt",
        return_token_type_ids=False,
    )

    def sentences(split: str) -> list[tuple[dict[str, torch.Tensor], list[int]]]:
        table = rows(data("sst2", f"{split}.tsv"), delimiter="\t", quoting=csv.QUOTE_NONE)
        if split == "test":  # less padding
            table.sort(key=lambda row: len(row["sentence"]))
        return [
            (dict(encode([row["sentence"] for row in some])), [int(row["label"]) for row in some])
            for some in batched(table, 16)
        ]

    def score(model: nn.Module) -> float:
        return accuracy(lambda x: model.eval()(**placed_like(model, x)).logits, sentences("test"))

    model = AutoModelForSequenceClassification.from_pretrained(name).eval()
    return Published(model, [x for x, _ in sentences("train")], score, "classifier")


class Distiller(nn.Module):
    """IMDN's block (Hui et al., 2019): each layer keeps 16 channels and passes on 48."""

    def __init__(self) -> None:
        super().__init__()
        self.conv1, self.conv2, self.conv3 = (
            nn.Sequential(nn.Conv2d(inputs, 64, 3, padding=1), nn.LeakyReLU(0.05, inplace=True))
            for inputs in (64, 48, 48)
        )
        self.conv4, self.conv1x1 = nn.Conv2d(48, 16, 3, padding=1), nn.Conv2d(64, 64, 1)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        kept, rest = [], x
        for layer in (self.conv1, self.conv2, self.conv3):
            part, rest = layer(rest).split((16, 48), dim=1)
            kept.append(part)
        return x + self.conv1x1(torch.cat([*kept, self.conv4(rest)], dim=1))


class Trunk(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.sub = nn.Sequential(*(Distiller() for _ in range(8)), nn.Conv2d(64, 64, 3, padding=1))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x + self.sub(x)


class IMDN(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        head, tail = nn.Conv2d(3, 64, 3, padding=1), nn.Conv2d(64, 48, 3, padding=1)
        self.model = nn.Sequential(head, Trunk(), tail, nn.PixelShuffle(4))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.model(x)


def imdn() -> Published:
    model = IMDN().eval()
    model.load_state_dict(load_file(data("weights", "imdn-x4.safetensors")))
    settings = densenas.DataSettings(train=[data("train", "DIV2K-small")], patch=32, batch=16)
    patches = itertools.islice(densenas.SuperResolution(4, settings).batches("all", 0), 512)
    test = ScoringSet(data("test", "Set14"), 4)
    return Published(
        model, [small for small, _ in patches], lambda own: test.score(own.eval()).psnr, "model.2"
    )


NETWORKS: dict[str, Callable[[], Published]] = {
    "densenet121": partial(classifier, "densenet121.ra_in1k", "classifier"),
    "distilbert": distilbert,
    "imdn": imdn,
    "resnet18": partial(classifier, "resnet18.a1_in1k", "fc"),
    "resnet50": partial(classifier, "resnet50.a1_in1k", "fc"),
    "deit-tiny": partial(classifier, "deit_tiny_patch16_224.fb_in1k", "head"),
}
