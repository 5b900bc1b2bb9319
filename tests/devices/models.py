"""Small models with their batches, on a device."""

import torch
from torch import nn

from tests.routes import accumulated, classifier


def placed(device, built):
    model, batch = built
    return model.to(device), tuple(tensor.to(device) for tensor in batch)


def mlp(device, **options):
    return placed(device, classifier(**options))


def convolutional(device, width=8):
    def block(inputs):
        return nn.Conv2d(inputs, width, 3, padding=1), nn.BatchNorm2d(width), nn.ReLU()

    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(width, 4)
    model = nn.Sequential(*block(3), *block(width), *head)
    return placed(device, (model, (torch.randn(12, 3, 8, 8), torch.randint(4, (12,)))))


def encoder(device, dropout):
    layer = nn.TransformerEncoderLayer(16, 2, 24, dropout, batch_first=True)
    model = nn.Sequential(layer, nn.Flatten(), nn.Linear(11 * 16, 4))
    return placed(device, (model, (torch.randn(6, 11, 16), torch.randint(4, (6,)))))


def flipped(loss):
    return lambda model, batch: loss(model, [tensor.flip(0) for tensor in batch]).backward()


def redrawn(**options):
    """Micro-batches with other masks. On the CPU, they would draw those of the whole batch."""
    return accumulated(each=lambda model: torch.rand(1), **options)


def scaling(route, name, factor):
    """The route, with one parameter's gradient off by a factor."""

    def wrong(model, batch):
        with model.get_parameter(name).register_hook(lambda grad: grad * factor):
            route(model, batch)

    return wrong


def under_autocast(loss, device):
    def narrow(model, batch):
        with torch.autocast(device.type, torch.bfloat16):
            return loss(model, batch)

    return narrow


def failing(report):
    return [name for name, row in report.parameters.items() if not row.verdict.ok]


def codes(report):
    return [cause.code for cause in report.causes]
