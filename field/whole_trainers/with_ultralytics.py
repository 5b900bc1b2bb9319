"""Ultralytics' YOLOv8n from its configuration, with the accumulation that it does by default."""

import json
from pathlib import Path

import numpy as np
from PIL import Image
from ultralytics import YOLO, settings
from ultralytics.models.yolo.detect import DetectionTrainer
from ultralytics.utils import USER_CONFIG_DIR

# Every switch among the settings is a tracker or a message.
settings.update({name: False for name, value in settings.items() if value is True})
# It would download this font, which only its plots use.
(USER_CONFIG_DIR / "Arial.ttf").touch()


class EarlyZeroGrad(DetectionTrainer):
    def preprocess_batch(self, batch: dict) -> dict:
        self.optimizer.zero_grad()
        return super().preprocess_batch(batch)


def _write_boxes(folder: Path) -> Path:
    rng = np.random.default_rng(0)
    for name in ("images", "labels"):
        (folder / name).mkdir()
    for i in range(16):
        pixels = rng.integers(256, size=(64, 64, 3), dtype=np.uint8)
        Image.fromarray(pixels).save(folder / "images" / f"{i}.png")
        box = " ".join(f"{value:.2f}" for value in rng.uniform(0.35, 0.65, 4))
        (folder / "labels" / f"{i}.txt").write_text(f"{i % 2} {box}")
    description = folder / "boxes.yaml"
    splits = {"path": str(folder), "train": "images", "val": "images"}
    description.write_text(json.dumps(splits | {"names": ["a", "b"]}))
    return description


def train(folder: Path, bug: bool) -> None:
    YOLO("yolov8n.yaml").train(
        trainer=EarlyZeroGrad if bug else DetectionTrainer,
        data=str(_write_boxes(folder)),
        project=str(folder),
        epochs=1,
        imgsz=64,
        batch=2,
        nbs=4,
        warmup_epochs=0,
        workers=0,
        device="cpu",
        amp=False,
        plots=False,
        val=False,
        pretrained=False,
    )
