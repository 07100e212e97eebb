"""sentence-transformers' embedders, with their pooling and normalising inside the module."""

import copy
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from densenas.errors import DenseNASError
from densenas.sources.source import FOLDER, ModelSource, library
from densenas.sources.transformers_models import MOST_TOKENS, tokens_expected


class Embedder(nn.Module):
    """From tokens to one vector for each text."""

    def __init__(self, stages: Any) -> None:
        super().__init__()
        self.stages = stages

    def forward(
        self, input_ids: Tensor, attention_mask: Tensor, token_type_ids: Tensor | None = None
    ) -> Tensor:
        features = {"input_ids": input_ids, "attention_mask": attention_mask}
        features |= {} if token_type_ids is None else {"token_type_ids": token_type_ids}
        return self.stages(features)["sentence_embedding"]


class SentenceSource(ModelSource):
    takes, outputs, formats = ("text",), "embeddings", (FOLDER,)

    def __init__(self, name: str, modules: list[dict[str, Any]]) -> None:
        """`modules` is the content of the model's modules.json."""
        self.name = name
        for kind in (str(module["type"]) for module in modules):
            if not kind.startswith("sentence_transformers."):
                raise DenseNASError(
                    f"{name} needs the code of {kind}, and densenas runs no code because a file "
                    "names it. Load it in a file.py, and give file.py:name."
                )
        stages = library("sentence_transformers", name).SentenceTransformer(
            name, device="cpu", trust_remote_code=False
        )
        self.model, self._tokenizer = Embedder(stages).eval(), copy.deepcopy(stages.tokenizer)
        self._longest = min(stages.max_seq_length or MOST_TOKENS, MOST_TOKENS)
        self._prompt = stages.prompts.get(stages.default_prompt_name) or ""
        self.expects = tokens_expected(name, self.preprocess([("a",)]))
        self.expects += f" Each text begins with {self._prompt!r}." * bool(self._prompt)
        self.expects += " The output is the finished embedding."

    def preprocess(self, items: list[Any]) -> dict[str, Tensor]:
        texts = [self._prompt + text for pair in items for text in pair]
        options = {"padding": True, "truncation": True, "max_length": self._longest}
        return dict(self._tokenizer(texts, **options, return_tensors="pt"))

    def save(self, model: Any, out: Path) -> None:
        model.stages.save(str(out), create_model_card=False)

    def loading_code(self, out: Path) -> str:
        return f"sentence_transformers.SentenceTransformer({str(out)!r})"
