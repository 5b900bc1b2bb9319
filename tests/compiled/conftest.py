import warnings

import pytest
import torch


@pytest.fixture(autouse=True)
def _nothing_compiled():
    # PyTorch hides this warning of Dynamo's own in a way that does not stop it from raising.
    warnings.filterwarnings("ignore", "The .grad attribute of a Tensor that is not a leaf")
    yield
    torch.compiler.reset()
