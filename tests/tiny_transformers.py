"""Transformers with random weights and a vocabulary of a few words, saved as a hub holds them."""

import random

import torch
import transformers

WORDS = [consonant + vowel for consonant in "bdfgklmn" for vowel in "aeiou"]
SIZES = {"vocab_size": 45, "hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}


def sentences(count):
    generator = random.Random(0)
    return [" ".join(generator.choices(WORDS, k=generator.randint(3, 30))) for _ in range(count)]


def write_classifier(folder):
    torch.manual_seed(0)
    sizes = {"intermediate_size": 128, "max_position_embeddings": 40, "initializer_range": 0.1}
    config = transformers.BertConfig(**SIZES, **sizes)
    transformers.BertForSequenceClassification(config).save_pretrained(folder)
    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *WORDS]
    vocabulary = {token: number for number, token in enumerate(tokens)}
    transformers.BertTokenizer(vocab=vocabulary).save_pretrained(folder)
    return folder
