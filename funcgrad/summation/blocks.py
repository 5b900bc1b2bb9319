"""How much of a tensor to work on at once, so that the passes over it stay in cache."""

import torch
from torch import Tensor

# Elements a CPU thread. With fewer, starting the threads for each op costs more than the cache
# saves.
_GRAIN = 2**18
# An accelerator pays for each kernel launch, so there a block only bounds the scratch memory.
_ACCELERATOR_BLOCK = 2**22
_MIN_TILE_HEIGHT = 64


def block_size(tensor: Tensor) -> int:
    """Elements in each buffer of a kernel that keeps about six buffers busy."""
    if tensor.device.type == "cpu":
        return _GRAIN * torch.get_num_threads()
    return _ACCELERATOR_BLOCK


def tile_shape(rows: Tensor, blocks: int) -> tuple[int, int]:
    """The height (a power of two) and width of tiles of a matrix that hold `blocks` blocks."""
    area = blocks * block_size(rows)
    count, width = rows.shape
    height = 1 << (max(_MIN_TILE_HEIGHT, area // width).bit_length() - 1)
    return height, min(width, max(1, area // min(height, count)))
