"""A tokenizer and sentences of unequal lengths, made without a download."""

import random

from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from field.architectures import VOCABULARY

WORDS = ["<pad>", "<start>", "<end>", *(f"w{i}" for i in range(3, VOCABULARY))]


def tokenizer():
    backend = Tokenizer(models.WordLevel({word: i for i, word in enumerate(WORDS)}, "<pad>"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return PreTrainedTokenizerFast(tokenizer_object=backend, pad_token="<pad>", eos_token="<end>")


def sentences(seed, count=12):
    rng = random.Random(seed)
    return [
        "".join(f" {w}" for w in rng.choices(WORDS[3:], k=rng.randint(2, 7))) for _ in range(count)
    ]
