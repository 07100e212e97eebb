"""Trained networks that other people published, with samples to calibrate on and a test score.

DENSENAS_DATA names a folder with `imagenet/{train,test}` (224×224 pictures and `labels.csv`),
`wikitext/{train,test}.txt`,
`sst2/{train,test}.tsv`, `stsb/{train,test}.csv`, `coco/{train,test}` (320×320 pictures and
`boxes.csv`), `train/DIV2K-small`, `test/Set14` and `weights/{imdn-x4,yolov5n}.safetensors`.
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
from densenas.tasks.base import take_samples
from densenas.tasks.sr.scoring.evaluation import ScoringSet


@dataclass
class Published:
    model: nn.Module
    batches: list[Any]
    """Unlabelled training samples. `shrink` calibrates on 512, and its steps use all."""
    score: Callable[[nn.Module], float]
    """On the test set: accuracy, mAP or Spearman's correlation in points, dB or perplexity."""
    last_layer: str
    labelled: Callable[[], list[tuple[Any, Any]]] = list
    """Single training samples with their labels, for a peer that needs them."""
    metric: Callable[[list[torch.Tensor], list[Any]], float] | None = None
    """The score of the outputs for those, given their labels."""
    blocks: str = ""
    """The path of a language model's list of layers."""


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


def singly(batches: list[tuple[Any, list[int]]]) -> list[tuple[Any, int]]:
    return [
        (take_samples(inputs, slice(at, at + 1)), label)
        for inputs, labels in batches
        for at, label in enumerate(labels)
    ]


def top_1(outputs: list[torch.Tensor], labels: list[int]) -> float:
    return accuracy(lambda logits: logits, [(torch.cat(outputs), labels)])


def classifier(name: str, last_layer: str) -> Published:
    import timm

    def pictures(split: str, step: int = 1) -> list[tuple[torch.Tensor, list[int]]]:
        found = []
        for some in batched(rows(data("imagenet", split, "labels.csv"))[::step], 16):
            files = [Image.open(data("imagenet", split, row["file"])) for row in some]
            pixels = torch.tensor(np.stack([file.convert("RGB") for file in files]))
            x = (pixels.permute(0, 3, 1, 2) / 255 - mean) / deviation
            found.append((x, [int(row["label"]) for row in some]))
        return found

    def score(model: nn.Module) -> float:
        return accuracy(lambda x: model.eval()(placed_like(model, x)), pictures("test"))

    model = timm.create_model(name, pretrained=True).eval()
    mean, deviation = torch.tensor([model.pretrained_cfg[x] for x in ("mean", "std")])[
        ..., None, None
    ]
    batches = [x for x, _ in pictures("train")]
    return Published(model, batches, score, last_layer, lambda: singly(pictures("train", 4)), top_1)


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
    training = sentences("train")
    batches = [x for x, _ in training]
    return Published(model, batches, score, "classifier", lambda: singly(training[:16]), top_1)


class Embedder(nn.Module):
    """An encoder with sentence-transformers' mean pooling and normalisation."""

    def __init__(self, encoder: nn.Module) -> None:
        super().__init__()
        self.encoder = encoder

    def forward(self, input_ids: torch.Tensor, attention_mask: torch.Tensor) -> torch.Tensor:
        tokens = self.encoder(input_ids, attention_mask).last_hidden_state
        return nn.functional.normalize((tokens * attention_mask[..., None]).sum(1))


def minilm() -> Published:
    from scipy.stats import spearmanr
    from transformers import AutoModel, AutoTokenizer

    name = "sentence-transformers/all-MiniLM-L6-v2"
    tokenizer = AutoTokenizer.from_pretrained(name)

    def pairs(split: str) -> list[dict[str, str]]:
        return rows(data("stsb", f"{split}.csv"), fieldnames=["first", "second", "similarity"])

    def encoded(table: list[dict[str, str]], column: str) -> list[dict[str, torch.Tensor]]:
        options = {"padding": True, "return_tensors": "pt", "return_token_type_ids": False}
        texts = batched([row[column] for row in table], 16)
        return [dict(tokenizer(some, **options)) for some in texts]

    @torch.no_grad()
    def score(table: list[dict[str, str]], model: nn.Module) -> float:
        first, second = (
            torch.cat([model.eval()(**placed_like(model, x)) for x in encoded(table, column)])
            for column in ("first", "second")
        )
        truth = [float(row["similarity"]) for row in table]
        return 100 * float(spearmanr((first * second).sum(1).cpu(), truth).statistic)

    model = Embedder(AutoModel.from_pretrained(name, add_pooling_layer=False)).eval()
    return Published(model, encoded(pairs("train"), "first"), partial(score, pairs("test")), "")


def language_model(name: str, length: int, blocks: str) -> Published:
    """128 passages to calibrate on, and 8,192 tokens to score on."""
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(name, model_max_length=10**9)

    def passages(split: str, count: int) -> list[dict[str, torch.Tensor]]:
        ids = tokenizer(data("wikitext", f"{split}.txt").read_text("utf-8")).input_ids
        every = torch.tensor(ids).unfold(0, length, length)
        return [{"input_ids": x} for x in every[:: len(every) // count][:count].split(4)]

    @torch.no_grad()
    def score(model: nn.Module) -> float:
        batches = placed_like(model.eval(), passages("test", 8192 // length))
        return float(
            torch.stack([model(**x, labels=x["input_ids"]).loss for x in batches]).mean().exp()
        )

    model = AutoModelForCausalLM.from_pretrained(name, use_cache=False, dtype=torch.float32).eval()
    return Published(model, passages("train", 128), score, "lm_head", blocks=blocks)


def yolov5n() -> Published:
    from detection import YOLOv5n, mean_average_precision

    def pictures(split: str) -> tuple[torch.Tensor, list[torch.Tensor]]:
        files = sorted(data("coco", split).glob("*.jpg"))
        boxes = {file.name: [] for file in files}
        for row in rows(data("coco", split, "boxes.csv")):
            boxes[row.pop("file")].append([float(number) for number in row.values()])
        pixels = torch.tensor(np.stack([Image.open(file).convert("RGB") for file in files]))
        truths = [torch.tensor(found).view(-1, 5) for found in boxes.values()]
        return pixels.permute(0, 3, 1, 2).contiguous() / 255, truths

    @torch.no_grad()
    def score(model: nn.Module) -> float:
        x, truths = pictures("test")
        return metric([model.eval()(placed_like(model, one)).cpu() for one in x.split(1)], truths)

    def metric(outputs: list[torch.Tensor], truths: list[torch.Tensor]) -> float:
        return mean_average_precision([each[0] for each in outputs], truths)

    model = YOLOv5n().eval()
    model.load_state_dict(load_file(data("weights", "yolov5n.safetensors")))
    x, truths = pictures("train")
    labelled = partial(list, list(zip(x.split(1), truths, strict=True)))
    return Published(model, list(x.split(8)), score, "model.24", labelled, metric)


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
    patches = list(itertools.islice(densenas.SuperResolution(4, settings).batches("all", 0), 512))
    test = ScoringSet(data("test", "Set14"), 4)

    def psnr(outputs: list[torch.Tensor], truths: list[torch.Tensor]) -> float:
        return -10 * float((torch.cat(outputs) - torch.stack(truths)).square().mean().log10())

    batches, labelled = [small for small, _ in patches], partial(singly, patches[:8])
    return Published(model, batches, lambda x: test.score(x.eval()).psnr, "model.2", labelled, psnr)


NETWORKS: dict[str, Callable[[], Published]] = {
    "densenet121": partial(classifier, "densenet121.ra_in1k", "classifier"),
    "distilbert": distilbert,
    "imdn": imdn,
    "resnet18": partial(classifier, "resnet18.a1_in1k", "fc"),
    "resnet50": partial(classifier, "resnet50.a1_in1k", "fc"),
    "deit-tiny": partial(classifier, "deit_tiny_patch16_224.fb_in1k", "head"),
    "distilgpt2": partial(language_model, "distilbert/distilgpt2", 128, "transformer.h"),
    "smollm2": partial(language_model, "HuggingFaceTB/SmolLM2-135M-Instruct", 256, "model.layers"),
    "vit-tiny": partial(classifier, "vit_tiny_patch16_224.augreg_in21k_ft_in1k", "head"),
    "minilm": minilm,
    "mobilenetv3": partial(classifier, "mobilenetv3_small_100.lamb_in1k", "classifier"),
    "yolov5n": yolov5n,
}
