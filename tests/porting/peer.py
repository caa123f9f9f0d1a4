import os
import subprocess
from pathlib import Path

import numpy as np
import pytest


def in_torch(folder, *arguments):
    """Runs a job of torch_side.py in `folder`, and gives the logits if it wrote any."""
    if "SHARDAX_PEERS_PYTHON" not in os.environ:
        pytest.skip("SHARDAX_PEERS_PYTHON names no Python with PyTorch, transformers and PEFT")
    command = [os.environ["SHARDAX_PEERS_PYTHON"], Path(__file__).with_name("torch_side.py"), *arguments]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr
    return np.load(folder / "logits.npy") if (folder / "logits.npy").exists() else None
