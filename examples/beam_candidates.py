"""One LSTM scores several beam candidates in one loss. Does each of them reach its gradient?"""

import torch
from torch import nn

import funcgrad


def expected_risk(model, batch):
    candidates, risks = batch
    scores = [model.score(model.lstm(model.embed(tokens))[0]).sum() for tokens in candidates]
    return torch.stack(scores).softmax(0) @ risks


def main():
    torch.manual_seed(0)
    model = nn.ModuleDict(
        {"embed": nn.Embedding(30, 8), "lstm": nn.LSTM(8, 16), "score": nn.Linear(16, 1)}
    )
    batch = torch.randint(30, (4, 7)), torch.tensor([0.0, 1.0, 3.0, 2.0])
    uses = funcgrad.parameter_uses(model, expected_risk, batch, params="lstm.weight*")
    print(uses)
    return uses


if __name__ == "__main__":
    main()
