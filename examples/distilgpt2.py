"""Pretrained distilgpt2 on padded sentences: per-sample gradients, and the accumulation bug.

It downloads the model, and needs the `huggingface` extra.
"""

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import funcgrad

NAME = "distilbert/distilgpt2"
SENTENCES = [
    "The ferry leaves at nine.",
    "Nobody had told the new baker that the oven ran twenty degrees hot on rainy days.",
    "Bring a coat.",
    "It rained all week.",
    "After the last train had gone, she walked home along the river and counted the bridges.",
    "The committee met twice, argued about the budget, and decided nothing.",
    "He kept bees.",
    "Most maps of the valley still show a lake that dried up before the war.",
]


def load():
    tokenizer = AutoTokenizer.from_pretrained(NAME)
    tokenizer.pad_token = tokenizer.eos_token
    batch = tokenizer(SENTENCES, padding=True, return_tensors="pt")
    batch["labels"] = batch.input_ids.masked_fill(batch.attention_mask == 0, -100)
    return AutoModelForCausalLM.from_pretrained(NAME), batch


def loss_fn(model, batch):
    return model(**batch).loss


def error_against_a_loop(model, batch):
    grads = funcgrad.per_sample_grads(model, loss_fn, batch)
    print(grads)
    errors = []
    for i, choice in enumerate(torch.eye(len(SENTENCES))):
        loss = loss_fn(model, {key: value[i : i + 1] for key, value in batch.items()})
        expected = torch.autograd.grad(loss, list(model.parameters()))
        gaps = [a - b for a, b in zip(grads.sum(weights=choice).values(), expected, strict=True)]
        errors.append(torch.nn.utils.get_total_norm(gaps) / torch.nn.utils.get_total_norm(expected))
    print(f"Largest relative error against an autograd loop: {max(errors):.1e}\n")
    return grads.engine, max(errors)


def full_batch(model, batch):
    loss_fn(model, batch).backward()


def weighted_by_tokens(model, batch):
    targets = batch["labels"][:, 1:] != -100
    for rows in torch.arange(len(targets)).split(2):
        share = targets[rows].sum() / targets.sum()
        (loss_fn(model, {key: value[rows] for key, value in batch.items()}) * share).backward()


def main():
    model, batch = load()
    rows = error_against_a_loop(model, batch)
    usual = funcgrad.check_accumulation(model, loss_fn, batch, micro_batch_size=2)
    cured = funcgrad.compare(model, full_batch, weighted_by_tokens, batch)
    training = funcgrad.check_accumulation(model.train(), loss_fn, batch, micro_batch_size=2)
    print(
        "The usual recipe:", usual, "Its remedy:", cured, "In training mode:", training, sep="\n\n"
    )
    return rows, usual, cured, training


if __name__ == "__main__":
    main()
