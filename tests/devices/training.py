"""A loop as it is written for a GPU, with what such loops switch on. `--bug` plants a mistake."""

import argparse
import contextlib
import os

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, TensorDataset

WORDS, LENGTH, WIDTH, ACCUMULATION = 50, 32, 64, 2


class Cnn(nn.Sequential):
    def __init__(self, args):
        def block(inputs):
            return nn.Conv2d(inputs, 32, 3, padding=1, bias=False), nn.BatchNorm2d(32), nn.ReLU()

        head = nn.AdaptiveAvgPool2d(2), nn.Flatten(), nn.Dropout(0.1), nn.Linear(128, WORDS)
        super().__init__(*block(3), nn.MaxPool2d(2), *block(32), *head)


class Recurrent(nn.Module):
    def __init__(self, args):
        super().__init__()
        self.embed, self.head = nn.Embedding(WORDS, WIDTH), nn.Linear(WIDTH, WORDS)
        self.rnn = nn.LSTM(WIDTH, WIDTH, 2, dropout=0.1, batch_first=True)

    def forward(self, ids):
        return self.head(self.rnn(self.embed(ids))[0])


class Gpt(nn.Module):
    def __init__(self, args):
        super().__init__()
        self.args = args
        self.embed, self.places = nn.Embedding(WORDS, WIDTH), nn.Embedding(LENGTH, WIDTH)
        self.norm, self.qkv = nn.RMSNorm(WIDTH, 1e-6), nn.Linear(WIDTH, 3 * WIDTH)
        self.mlp = nn.Sequential(
            nn.LayerNorm(WIDTH), nn.Linear(WIDTH, WIDTH), nn.GELU(), nn.Dropout(0.1)
        )
        self.head = nn.Linear(WIDTH, WORDS)

    def block(self, x):
        q, k, v = self.qkv(self.norm(x.float())).unflatten(2, (3, 2, -1)).permute(2, 0, 3, 1, 4)
        dropout, causal = 0.1 * self.training, self.args.bug != "mask"
        mixed = F.scaled_dot_product_attention(q, k, v, dropout_p=dropout, is_causal=causal)
        x = x + mixed.transpose(1, 2).flatten(2)
        return x + self.mlp(x)

    def forward(self, ids):
        x = self.embed(ids) + self.places(torch.arange(ids.shape[1], device=ids.device))
        if not self.args.checkpoint:
            return self.head(self.block(x))
        same_masks = self.args.bug != "masks"
        return self.head(
            checkpoint(self.block, x, use_reentrant=False, preserve_rng_state=same_masks)
        )


def options():
    parser = argparse.ArgumentParser()
    parser.add_argument("device", type=torch.device)
    parser.add_argument("model", choices=["cnn", "lstm", "gpt"])
    parser.add_argument("--precision", choices=["tf32", "bfloat16", "float16"])
    parser.add_argument("--compile", metavar="MODE")
    parser.add_argument("--wrap", choices=["ddp", "fsdp", "dp"])
    parser.add_argument("--workers", type=int, default=0)
    for switch in ("checkpoint", "fused", "stream"):
        parser.add_argument(f"--{switch}", action="store_true")
    parser.add_argument("--bug", choices=["mean", "clip", "stale", "mask", "masks"])
    return parser.parse_args()


def samples(kind):
    if kind == "cnn":
        return TensorDataset(torch.randn(128, 3, 16, 16), torch.randint(WORDS, (128,)))
    ids = torch.randint(1, 5, (128, LENGTH + 1)).cumsum(1) % WORDS
    padding = torch.arange(LENGTH) >= torch.randint(4, LENGTH, (128, 1))
    return TensorDataset(ids[:, :-1], ids[:, 1:].masked_fill(padding, -100))


def wrapped(model, args):
    if args.wrap in ("ddp", "fsdp"):
        torch.accelerator.set_device_index(int(os.environ["LOCAL_RANK"]))
        dist.init_process_group()
    if args.wrap == "fsdp":
        fully_shard(model, mp_policy=MixedPrecisionPolicy(torch.bfloat16, torch.float32))
    elif args.wrap:
        model = (nn.DataParallel if args.wrap == "dp" else nn.parallel.DistributedDataParallel)(
            model
        )
    return torch.compile(model, mode=args.compile) if args.compile else model


def sent(batch, device, stream):
    """As a prefetcher does it, if there is a stream."""
    with stream or contextlib.nullcontext():
        batch = [tensor.to(device, non_blocking=True) for tensor in batch]
    if stream:
        torch.accelerator.current_stream().wait_stream(stream)
        for tensor in batch:
            tensor.record_stream(torch.accelerator.current_stream())
    return batch


def main(args):
    torch.backends.cudnn.benchmark = True
    if args.precision == "tf32":
        torch.set_float32_matmul_precision("high")
    half = getattr(torch, args.precision or "", None)
    model = {"cnn": Cnn, "lstm": Recurrent, "gpt": Gpt}[args.model](args).to(args.device)
    if args.model == "cnn":
        model = model.to(memory_format=torch.channels_last)
    model = wrapped(model, args)
    optimizer = torch.optim.AdamW(model.parameters(), fused=args.fused or None)
    scaler = torch.GradScaler(args.device.type, enabled=half == torch.float16)
    stream = torch.Stream(args.device) if args.stream else None
    loader = DataLoader(
        samples(args.model),
        8,
        shuffle=True,
        num_workers=args.workers,
        pin_memory=args.device.type != "cpu",
    )
    batches = iter(loader)
    for _ in range(len(loader) // ACCUMULATION):
        window = [sent(next(batches), args.device, stream) for _ in range(ACCUMULATION)]
        count = sum((labels != -100).sum() for _, labels in window)
        for inputs, labels in window:
            with torch.autocast(args.device.type, half, enabled=bool(half)):
                scores = model(inputs).flatten(0, -2).float()
                if args.bug == "mean":
                    loss = F.cross_entropy(scores, labels.flatten()) / ACCUMULATION
                else:
                    loss = F.cross_entropy(scores, labels.flatten(), reduction="sum") / count
            scaler.scale(loss).backward()
        if args.bug != "clip":
            scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        scaler.step(optimizer)
        scaler.update()
        if args.bug != "stale":
            optimizer.zero_grad()
    if dist.is_initialized():
        dist.destroy_process_group()


if __name__ == "__main__":
    main(options())
