import warnings

import pytest
import torch


@pytest.fixture(autouse=True)
def _nothing_compiled():
    # Dynamo hides these warnings of its own in a way that does not stop them from raising.
    warnings.filterwarnings("ignore", ".*Function.*should not be instantiated")
    warnings.filterwarnings("ignore", "The .grad attribute of a Tensor that is not a leaf")
    yield
    torch.compiler.reset()
