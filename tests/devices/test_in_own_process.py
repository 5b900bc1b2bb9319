import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.oracle import OLD_TORCH


@pytest.mark.skipif(OLD_TORCH, reason="the simulated device does not build against torch 2.9")
@pytest.mark.slow
def test_on_the_simulated_device():
    if not shutil.which(os.getenv("CXX", "c++")):
        pytest.skip("the simulated device needs a C++ compiler: install one, or set CXX")
    here, marks = Path(__file__).parent, "slow or not slow"
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", "-m", marks, here]
    environment = {**os.environ, "FUNCGRAD_TEST_DEVICE": "sim"}
    done = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout[-20_000:] + done.stderr[-5_000:]
