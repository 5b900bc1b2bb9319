"""YOLOv8n's summed gradient over two micro-batches of two, with the four images paired two ways."""

import torch
from ultralytics.cfg import get_cfg
from ultralytics.nn.tasks import DetectionModel

from field.findings.gaps import show

PAIRINGS = ([[0, 1], [2, 3]], [[0, 2], [1, 3]])


def gradients(batch_statistics: bool, own_loss: bool) -> list[torch.Tensor]:
    """Without its own loss, the loss is a plain sum over the images' predictions."""
    torch.manual_seed(0)
    model = DetectionModel("yolov8n.yaml", nc=2, verbose=False).train()
    model.args = get_cfg()
    images, boxes = torch.rand(4, 3, 64, 64), 0.35 + 0.3 * torch.rand(4, 4)
    for module in model.modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            module.train(batch_statistics)
    found = []
    for pairing in PAIRINGS:
        model.zero_grad()
        for pair in pairing:
            if own_loss:
                targets = {
                    "batch_idx": torch.arange(2),
                    "cls": torch.zeros(2),
                    "bboxes": boxes[pair],
                }
                loss, _ = model({"img": images[pair], **targets})
            else:
                predictions = model(images[pair])
                loss = predictions["boxes"].sin().sum() + predictions["scores"].sin().sum()
            loss.sum().backward()
        found.append(
            torch.cat([p.grad.flatten() for p in model.parameters() if p.grad is not None])
        )
    return found


if __name__ == "__main__":
    show("frozen BatchNorm and a plain sum, the control", *gradients(False, False), differs=False)
    show("BatchNorm alone", *gradients(True, False))
    show("its loss alone", *gradients(False, True))
    show("as it trains", *gradients(True, True))
