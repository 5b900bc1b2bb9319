"""A next-letter model, trained with gradient accumulation. Each letter counts the same."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader

TEXT = "a gradient should not depend on how its batch was cut into smaller micro batches at all"
words = [torch.tensor([*f" {word} ".encode()]) for word in TEXT.split()]
loader = DataLoader(words, 2, collate_fn=lambda rows: pad_sequence(rows, batch_first=True))
model = nn.Sequential(nn.Embedding(128, 16), nn.Dropout(0.1), nn.Linear(16, 128))
optimizer = torch.optim.AdamW(model.parameters())

batches = iter(loader)
for window in zip(batches, batches, batches, batches, strict=False):
    letters = sum(ids[:, 1:].count_nonzero() for ids in window)
    for ids in window:
        logits, targets = model(ids[:, :-1]).mT, ids[:, 1:]
        loss = F.cross_entropy(logits, targets, ignore_index=0, reduction="sum") / letters
        loss.backward()
    optimizer.step()
    optimizer.zero_grad()
