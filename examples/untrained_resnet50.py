"""The two routes agree well on an untrained ResNet-50. Does that make the gradient right?

On a 10x10 image the late feature maps are 1x1, so BatchNorm normalises over just two values.
"""

import torch
import torch.nn.functional as F
from torch import nn

import funcgrad


def conv_norm(inputs, outputs, size, stride=1):
    conv = nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False)
    nn.init.kaiming_normal_(conv.weight, mode="fan_out")
    return [conv, nn.BatchNorm2d(outputs)]


class Bottleneck(nn.Module):
    def __init__(self, inputs, width, stride):
        super().__init__()
        self.body = nn.Sequential(
            *(*conv_norm(inputs, width, 1), nn.ReLU()),
            *(*conv_norm(width, width, 3, stride), nn.ReLU()),
            *conv_norm(width, 4 * width, 1),
        )
        self.skip = nn.Sequential(
            *conv_norm(inputs, 4 * width, 1, stride) if inputs != 4 * width else []
        )

    def forward(self, x):
        return F.relu(self.body(x) + self.skip(x))


def resnet50():
    layers, channels = [*conv_norm(3, 64, 7, 2), nn.ReLU(), nn.MaxPool2d(3, 2, 1)], 64
    for width, blocks in ((64, 3), (128, 4), (256, 6), (512, 3)):
        for i in range(blocks):
            layers.append(Bottleneck(channels, width, 2 if i == 0 and width > 64 else 1))
            channels = 4 * width
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(channels, 1000))


def losses(model, batch):
    return F.cross_entropy(model(batch[0]), batch[1], reduction="none")


def main():
    torch.manual_seed(0)
    batch = torch.randn(2, 3, 10, 10), torch.randint(1000, (2,))
    report = funcgrad.check_sum(resnet50(), losses, batch)
    print(report)
    return report


if __name__ == "__main__":
    main()
