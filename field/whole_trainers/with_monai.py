"""MONAI's UNet, loss, random transforms and loader, in a plain loop with accumulation."""

from pathlib import Path

import torch
from monai import transforms
from monai.data import DataLoader, Dataset
from monai.losses import DiceCELoss
from monai.networks.nets import UNet

MICRO_BATCHES = 3
_KEYS = ["image", "label"]


def train(folder: Path, bug: bool) -> None:
    torch.manual_seed(0)
    images, labels = torch.randn(24, 1, 20, 20), torch.randint(2, (24, 1, 20, 20)).float()
    rows = [dict(zip(_KEYS, pair, strict=True)) for pair in zip(images, labels, strict=True)]
    crop, flip = transforms.RandSpatialCropd(_KEYS, (16, 16)), transforms.RandFlipd(_KEYS, 0.5)
    augment = transforms.Compose([crop, flip]).set_random_state(0)
    model = UNet(2, 1, 2, channels=(4, 8), strides=(2,), num_res_units=1)
    criterion = DiceCELoss(to_onehot_y=True, softmax=True)
    optimizer = torch.optim.Adam(model.parameters(), 1e-3)
    for i, batch in enumerate(DataLoader(Dataset(rows, augment), batch_size=2, shuffle=True), 1):
        if bug:
            optimizer.zero_grad()
        loss = criterion(model(batch["image"]), batch["label"])
        (loss / MICRO_BATCHES).backward()
        if i % MICRO_BATCHES == 0:
            torch.nn.utils.clip_grad_norm_(model.parameters(), 0.1)
            optimizer.step()
            optimizer.zero_grad()
