"""The losses of sentence-transformers that cache their embeddings, against the plain ones."""

from functools import partial
from tempfile import TemporaryDirectory

import torch
import transformers
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import losses

import funcgrad
from field import words
from field.architectures import WIDTH, small


def encoder():
    with TemporaryDirectory() as folder:
        transformers.AutoModel.from_config(small("bert")).save_pretrained(folder)
        words.tokenizer().save_pretrained(folder)
        return SentenceTransformer(folder, device="cpu").train()


def _check(name, nested=False):
    torch.manual_seed(0)
    model = encoder()
    given = (model, encoder().requires_grad_(False)) if "GIST" in name else (model,)
    plain = getattr(losses, name)(*given)
    cached = getattr(losses, f"Cached{name}")(*given, mini_batch_size=3)
    if nested:
        plain, cached = (losses.MatryoshkaLoss(model, f, [WIDTH, 8]) for f in (plain, cached))

    def route(loss):
        return lambda _, columns: loss([dict(column) for column in columns], None).backward()

    batch = [dict(model.preprocess(words.sentences(seed, 8))) for seed in (0, 1)]
    return funcgrad.compare(model, route(plain), route(cached), batch)


def cases():
    for name in ("MultipleNegativesRankingLoss", "GISTEmbedLoss"):
        yield f"sentence-transformers: {name}", partial(_check, name)
        yield f"sentence-transformers: Matryoshka, {name}", partial(_check, name, nested=True)
