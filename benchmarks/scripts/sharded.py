"""Two steps of FSDP2 on 96 residual layers, which have 227 million parameters."""

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.utils.data import DataLoader, DistributedSampler

WIDTH = 1536


class Layer(nn.Linear):
    def forward(self, x):
        return x + super().forward(x).tanh() / 10


dist.init_process_group("gloo")
torch.manual_seed(0)
model = fully_shard(nn.Sequential(*(fully_shard(Layer(WIDTH, WIDTH)) for _ in range(96))))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
data = torch.randn(4 * dist.get_world_size(), WIDTH)
for x in DataLoader(data, 2, sampler=DistributedSampler(data)):
    model(x).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
dist.destroy_process_group()
