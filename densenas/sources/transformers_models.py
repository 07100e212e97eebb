"""transformers' models for text and for pictures."""

import copy
import inspect
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from densenas.errors import DenseNASError
from densenas.sources.source import FOLDER, ModelSource, library

MOST_TOKENS = 512
"""Longer texts are cut for calibration. The result takes whatever the original does."""

_KINDS = {
    "ForSequenceClassification": "classes",
    "ForImageClassification": "classes",
    "ForTokenClassification": "tags",
    "ForSemanticSegmentation": "tags",
    "ForObjectDetection": "detections",
    "ForCausalLM": "next-token",
    "LMHeadModel": "next-token",
}


class TransformersSource(ModelSource):
    formats = (FOLDER, ".safetensors")

    def __init__(self, name: str, config: dict[str, Any]) -> None:
        """`config` is the content of the model's config.json."""
        transformers, self.name = library("transformers", name), name
        architecture = (config.get("architectures") or ["AutoModel"])[0]
        known = config.get("model_type") in transformers.CONFIG_MAPPING
        if not known or not hasattr(getattr(transformers, architecture, None), "from_pretrained"):
            raise DenseNASError(
                f"This transformers has no {architecture} of the type {config.get('model_type')}, "
                "and densenas runs no code from a hub. Load it in a file.py, and give file.py:name."
            )
        model, report = getattr(transformers, architecture).from_pretrained(
            name, trust_remote_code=False, output_loading_info=True
        )
        if missing := sorted(key for key in report["missing_keys"] if "pooler" not in key):
            raise DenseNASError(f"{name} has no weights for {missing[0]} of {architecture}.")
        self.model, self.outputs = model.eval(), _kind(architecture, model.config)
        self._arguments = inspect.signature(model.forward).parameters
        if model.main_input_name == "pixel_values" and "input_ids" not in self._arguments:
            self._open_image_processor(transformers)
        elif model.main_input_name == "input_ids" and not _needs_more(model, self._arguments):
            self._open_tokenizer(transformers)
        else:
            raise DenseNASError(
                f"{architecture} takes more than a text or a picture. Make its batches in a "
                "file.py, and give the model and the --data as file.py:name."
            )

    def preprocess(self, items: list[Any]) -> dict[str, Tensor]:
        if self.takes == ("text",):
            options = {"padding": True, "truncation": True, "max_length": self._longest}
            texts = map(list, zip(*items, strict=True))
            batch = self._tokenizer(*texts, **options, return_tensors="pt")
        else:
            batch = self._processor(items, return_tensors="pt")
        return {name: x for name, x in batch.items() if name in self._arguments}

    def save(self, model: Any, out: Path) -> None:
        if not out.is_dir():
            return super().save(model, out)
        model.save_pretrained(out)
        self._processor.save_pretrained(out)
        return None

    def loading_code(self, out: Path) -> str:
        opening = f"transformers.{type(self.model).__name__}.from_pretrained"
        if out.is_dir():
            return f"{opening}({str(out)!r})"
        return f"densenas.load({str(out)!r}, into={opening}({self.name!r}))"

    def _open_tokenizer(self, transformers: Any) -> None:
        self.takes = ("text",)
        self._processor = transformers.AutoTokenizer.from_pretrained(
            self.name, trust_remote_code=False
        )
        # Without its files, transformers makes a tokenizer of the special tokens alone.
        if len(self._processor) <= len(self._processor.all_special_ids):
            raise DenseNASError(f"{self.name} has no tokenizer. Save one beside the model.")
        self._tokenizer = tokenizer = copy.deepcopy(self._processor)
        tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
        tokenizer.padding_side = "right"
        positions = getattr(self.model.config, "max_position_embeddings", None) or MOST_TOKENS
        self._longest = min(tokenizer.model_max_length, positions, MOST_TOKENS)
        self.expects = tokens_expected(self.name, self.preprocess([("a",)]))

    def _open_image_processor(self, transformers: Any) -> None:
        self._processor = transformers.AutoImageProcessor.from_pretrained(
            self.name, trust_remote_code=False
        )
        self.expects = f"float32 N×3×H×W, as the image processor of {_label(self.name)} makes it."


def tokens_expected(model: str, batch: dict[str, Tensor]) -> str:
    return f"int64 N×length {', '.join(batch)}, from the tokenizer of {_label(model)}."


def _label(name: str) -> str:
    """It goes into the file, and a local path is nobody's business."""
    return Path(name).resolve().name if Path(name).exists() else name


def _needs_more(model: nn.Module, arguments: Any) -> bool:
    is_dual_encoder = "pixel_values" in arguments and not getattr(model, "can_generate", bool)()
    return "decoder_input_ids" in arguments or is_dual_encoder


def _kind(architecture: str, config: Any) -> str | None:
    kind = next((kind for ending, kind in _KINDS.items() if ending in architecture), None)
    problem = getattr(config, "problem_type", None)
    is_scored = config.num_labels == 1 or problem in ("regression", "multi_label_classification")
    return "values" if kind == "classes" and is_scored else kind
