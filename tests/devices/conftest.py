"""These tests run on the device that FUNCGRAD_TEST_DEVICE names, such as "cuda" or "sim".

Registering the simulated device changes the whole process. So without that variable, only
test_in_own_process.py is collected, and it starts the others.
"""

import importlib
import os

import pytest
import torch

from funcgrad.core.state.memory import widest

DEVICE = os.environ.get("FUNCGRAD_TEST_DEVICE")
if DEVICE == "sim":
    importlib.import_module("tests.devices.simulated")


def pytest_ignore_collect(collection_path):
    starts_them = collection_path.name == "test_in_own_process.py"
    return True if starts_them == bool(DEVICE) else None


@pytest.fixture
def device():
    return torch.device(DEVICE)


@pytest.fixture
def real():
    if DEVICE == "sim":
        pytest.skip("needs a device with kernels of its own")


@pytest.fixture
def simulated():
    if DEVICE != "sim":
        pytest.skip("changes how the simulated device works")
    module = importlib.import_module("tests.devices.simulated")
    before = dict(vars(module.settings))
    yield module
    vars(module.settings).update(before)


@pytest.fixture
def tf32(request, device):
    if DEVICE == "sim":
        settings = request.getfixturevalue("simulated").settings
        settings.tf32_convolutions = settings.tf32_products = True
        yield
        return
    if device.type != "cuda" or not torch.cuda.is_tf32_supported():
        pytest.skip("needs TF32")
    before = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("high")
    yield
    torch.set_float32_matmul_precision(before)


@pytest.fixture
def without_float64(request, device):
    if DEVICE != "sim":
        if widest(device) == torch.float64:
            pytest.skip("needs a device without float64")
        yield
        return
    switch = request.getfixturevalue("simulated").no_float64
    switch.value = True
    widest.cache_clear()
    yield
    switch.value = False
    widest.cache_clear()
