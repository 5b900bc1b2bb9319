"""PyTorch Geometric's layers and loader, in a plain loop that classifies graphs."""

from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn
from torch_geometric.data import Batch, Data
from torch_geometric.loader import DataLoader
from torch_geometric.nn import GATConv, GCNConv, global_mean_pool

MICRO_BATCHES = 3


class Classifier(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.first, self.second, self.head = GCNConv(8, 16), GATConv(16, 16), nn.Linear(16, 3)

    def forward(self, graphs: Batch) -> torch.Tensor:
        nodes = self.first(graphs.x, graphs.edge_index).relu()
        nodes = self.second(nodes, graphs.edge_index)
        return self.head(global_mean_pool(nodes, graphs.batch))


def _graph(nodes: int) -> Data:
    edges = torch.randint(nodes, (2, 3 * nodes))
    return Data(x=torch.randn(nodes, 8), edge_index=edges, y=torch.randint(3, (1,)))


def train(folder: Path, bug: bool) -> None:
    torch.manual_seed(0)
    loader = DataLoader([_graph(4 + i % 7) for i in range(48)], batch_size=4, shuffle=True)
    model = Classifier()
    optimizer = torch.optim.Adam(model.parameters(), 1e-3)
    for i, graphs in enumerate(loader, 1):
        loss = F.cross_entropy(model(graphs), graphs.y)
        (loss / MICRO_BATCHES).backward()
        if i % MICRO_BATCHES == 0:
            if not bug:
                nn.utils.clip_grad_norm_(model.parameters(), 0.1)
            optimizer.step()
            if bug:
                nn.utils.clip_grad_norm_(model.parameters(), 0.1)
            optimizer.zero_grad()
