"""Goes on from a checkpoint without its optimizer's state. With --fixed it loads that too."""

import argparse

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

parser = argparse.ArgumentParser()
parser.add_argument("--resume")
parser.add_argument("--fixed", action="store_true")
args = parser.parse_args()

torch.manual_seed(0)
x = torch.randn(64, 8)
loader = DataLoader(TensorDataset(x, x @ torch.randn(8, 1)), batch_size=8)
model = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 1))
optimizer = torch.optim.AdamW(model.parameters(), lr=0.03)

first_epoch = 0
if args.resume:
    saved = torch.load(args.resume)
    model.load_state_dict(saved["model"])
    if args.fixed:
        optimizer.load_state_dict(saved["optimizer"])
    first_epoch = saved["epoch"] + 1

for epoch in range(first_epoch, 5):
    for inputs, targets in loader:
        F.mse_loss(model(inputs), targets).backward()
        optimizer.step()
        optimizer.zero_grad()
    state = {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "epoch": epoch}
    torch.save(state, "last.pt")
