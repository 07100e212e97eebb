"""A trained, published network keeps its accuracy. It downloads the weights."""

import csv

import pytest
import torch
from scipy.stats import spearmanr
from torch import nn

import densenas

CALIBRATION_PAIRS, SCORED_PAIRS = 128, 400


class MeanOfTokens(nn.Module):
    def __init__(self, encoder):
        super().__init__()
        self.encoder = encoder

    def forward(self, input_ids, attention_mask):
        states = self.encoder(input_ids, attention_mask).last_hidden_state
        return (states * attention_mask[..., None]).sum(1) / attention_mask.sum(1, keepdim=True)


def test_minilm_still_ranks_sentences_as_people_do(outside_data):
    if not (file := outside_data / "stsb" / "train.csv").is_file():
        pytest.skip("needs STS-B as stsb/train.csv: two sentences and their similarity a row")
    library = pytest.importorskip("sentence_transformers")
    published = library.SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2", device="cpu")
    model = MeanOfTokens(published[0].auto_model).eval()
    with file.open(encoding="utf-8", newline="") as lines:
        pairs = list(csv.reader(lines))[: CALIBRATION_PAIRS + SCORED_PAIRS]
    calibration, scored = pairs[:CALIBRATION_PAIRS], pairs[CALIBRATION_PAIRS:]

    def tokens(rows, column):
        texts, options = [row[column] for row in rows], {"return_token_type_ids": False}
        return dict(published.tokenizer(texts, padding=True, return_tensors="pt", **options))

    with torch.no_grad():
        index = model(**tokens(scored, 1))

    @torch.no_grad()
    def correlation(network):
        """As where new queries meet an index that the original made."""
        cosines = torch.cosine_similarity(network(**tokens(scored, 0)), index)
        return spearmanr(cosines, [float(row[2]) for row in scored]).statistic

    batches = [tokens(calibration[start::8], side) for start in range(8) for side in (0, 1)]
    small = densenas.shrink(model, batches, budget="50%", cost="multi-adds")
    assert small.cost.multi_adds <= 0.5 * small.dense_cost.multi_adds
    before, after = correlation(model), correlation(small.model)
    assert before > 0.8
    assert after > before - 0.04
    with torch.no_grad():
        cosine = torch.cosine_similarity(small.model(**tokens(scored, 1)), index).mean()
    assert cosine > 0.88  # It is 0.92. The ranking alone hardly shows a poor reconstruction.
