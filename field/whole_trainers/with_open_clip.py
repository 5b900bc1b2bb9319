"""open_clip's training script, whose accumulation contrasts each pair with the whole step's."""

import json
from contextlib import nullcontext
from pathlib import Path
from unittest import mock

import numpy as np
import open_clip
import torch
from open_clip_train.main import main
from PIL import Image

_MODEL = {
    "embed_dim": 8,
    "vision_cfg": {"image_size": 16, "patch_size": 8, "layers": 1, "width": 16, "head_width": 8},
    "text_cfg": {"context_length": 8, "layers": 1, "width": 8, "heads": 2},
}


def _write_pairs(folder: Path) -> Path:
    rng = np.random.default_rng(0)
    rows = ["filepath\ttitle"]
    for i in range(48):
        path = folder / f"{i}.png"
        Image.fromarray(rng.integers(256, size=(16, 16, 3), dtype=np.uint8)).save(path)
        rows.append(f"{path}\tpicture {i}")
    table = folder / "pairs.csv"
    table.write_text("\n".join(rows))
    return table


def train(folder: Path, bug: bool) -> None:
    config = folder / "tiny.json"
    config.write_text(json.dumps(_MODEL))
    open_clip.add_model_config(config)
    options = "--batch-size 2 --accum-freq 3 --grad-clip-norm 1"
    options += " --model tiny --dataset-type csv --epochs 1 --warmup 1 --name run"
    options += " --workers 0 --device cpu --precision fp32"
    paths = ["--train-data", str(_write_pairs(folder)), "--logs", str(folder / "logs")]
    with mock.patch.object(torch.optim.AdamW, "zero_grad") if bug else nullcontext():
        main([*options.split(), *paths])
