import random

import pytest
import torch


@pytest.fixture(autouse=True)
def _seeded():
    torch.set_num_threads(1)  # The suite runs in two processes, and its tensors are tiny.
    torch.manual_seed(0)
    random.seed(0)
