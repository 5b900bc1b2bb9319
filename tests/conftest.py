import os
import random
import signal

import pytest
import torch
from torch.overrides import _get_current_function_mode_stack
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack

if not torch.cuda.is_available():  # Triton reads this when it is imported, as Dynamo may do.
    os.environ["TRITON_INTERPRET"] = "1"


@pytest.fixture(autouse=True, scope="session")
def _ctrl_c_raises():
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job ignores it.


@pytest.fixture(autouse=True)
def _seeded():
    torch.set_num_threads(1)  # The suite runs in two processes, and its tensors are tiny.
    torch.manual_seed(0)
    random.seed(0)


@pytest.fixture(autouse=True)
def _no_mode_is_left():
    def modes():
        return _get_current_function_mode_stack(), _get_current_dispatch_mode_stack()

    before = modes()
    yield
    assert modes() == before
