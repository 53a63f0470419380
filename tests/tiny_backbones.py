"""Tiny random encoders, saved as Hugging Face folders, and rows for them."""

import numpy as np
import pandas as pd
import torch
from transformers import BertConfig, BertModel, BertTokenizer, ViTConfig, ViTImageProcessorPil, ViTModel

TOPICS = {"food": "bread soup rice apple", "sport": "ball goal race swim", "music": "song drum flute tune"}
WORDS = [*" ".join(TOPICS.values()).split(), *["the", "a", "of", "and", "very", "some", "zebra", "quartz"]]
SIZES = {"hidden_size": 24, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 32}


def bert_config(**more):
    return BertConfig(vocab_size=len(WORDS) + 5, max_position_embeddings=16, **SIZES, **more)


def tokenizer():
    return BertTokenizer({word: at for at, word in enumerate(["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *WORDS])})


def text_backbone(folder, seed=0):
    torch.manual_seed(seed)
    BertModel(bert_config()).save_pretrained(folder)
    tokenizer().save_pretrained(folder)
    return str(folder)


def image_backbone(folder):
    torch.manual_seed(0)
    ViTModel(ViTConfig(image_size=16, patch_size=4, **SIZES)).save_pretrained(folder)
    ViTImageProcessorPil(size={"height": 16, "width": 16}).save_pretrained(folder)
    return str(folder)


def messages(rows, seed=0):
    """Texts of four to eight words, of which three tell the topic."""
    rng = np.random.default_rng(seed)
    topics = rng.choice(list(TOPICS), rows)
    words = ([*rng.choice(TOPICS[own].split(), 3), *rng.choice(WORDS[12:18], rng.integers(1, 6))] for own in topics)
    return pd.DataFrame({"message": [" ".join(rng.permutation(own)) for own in words], "topic": topics})
