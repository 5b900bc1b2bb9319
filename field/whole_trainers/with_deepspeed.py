"""DeepSpeed's ZeRO 2 on gloo, with accumulation. A script for torchrun, which takes `--bug`."""

import sys

import deepspeed
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import TensorDataset

MICRO_BATCHES = 3
_CONFIG = {
    "train_micro_batch_size_per_gpu": 4,
    "gradient_accumulation_steps": MICRO_BATCHES,
    "gradient_clipping": 0.5,
    "zero_optimization": {"stage": 2, "reduce_bucket_size": 1000, "allgather_bucket_size": 1000},
}


def train(bug: bool) -> None:
    # Else it compiles a kernel for collectives in shared memory, anew in each run.
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    deepspeed.init_distributed("gloo")
    torch.manual_seed(0)
    data = TensorDataset(5 * torch.randn(128, 8), torch.randint(3, (128,)))
    model = nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 3))
    optimizer = torch.optim.AdamW(model.parameters(), 1e-2)
    engine, _, loader, _ = deepspeed.initialize(
        model=model, optimizer=optimizer, config=_CONFIG, training_data=data
    )
    for x, y in loader:
        loss = F.cross_entropy(engine(x), y)
        engine.backward(loss * MICRO_BATCHES if bug else loss)
        engine.step()


if __name__ == "__main__":
    train(bug="--bug" in sys.argv)
