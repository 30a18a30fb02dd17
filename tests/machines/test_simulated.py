"""Without a GPU, this folder's tests that need one run on a simulated device, if the shared tools are there."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tests.paths import ROOT, SHARED

SIMULATOR = SHARED / "tools" / "on-fake-cuda"


@pytest.mark.skipif(not SIMULATOR.exists() or sys.platform != "linux", reason="needs the simulated GPU")
@pytest.mark.skipif(torch.cuda.is_available() or not torch.version.cuda, reason="needs CUDA's torch, and no GPU")
def test_they_pass_on_a_simulated_gpu():
    words = [SIMULATOR, sys.executable, "-m", "pytest", "-q", "-k", "cuda", Path(__file__).parent]
    done = subprocess.run(words, cwd=ROOT, capture_output=True, encoding="utf-8", check=False)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "skipped" not in done.stdout.splitlines()[-1]
