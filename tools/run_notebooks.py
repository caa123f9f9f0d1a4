"""Runs notebooks from top to bottom in an empty folder, and stores their outputs."""

import os
import sys
import tempfile
from pathlib import Path

import nbclient
import nbformat


def run(path: Path) -> nbformat.NotebookNode:
    """The notebook with fresh outputs. A cell that fails raises."""
    notebook = nbformat.read(path, as_version=4)
    quiet = {
        "HF_HUB_DISABLE_PROGRESS_BARS": "1",
        "HF_HUB_VERBOSITY": "error",
        "PYTHONWARNINGS": "ignore:IProgress",
        "TF_CPP_MIN_LOG_LEVEL": "3",  # XLA logs an error for a step that does not fit
    }
    environment = (
        os.environ | quiet | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    )
    with tempfile.TemporaryDirectory() as folder:
        nbclient.NotebookClient(notebook, timeout=600, record_timing=False).execute(
            cwd=folder, env=environment
        )
    return notebook


if __name__ == "__main__":
    for name in sys.argv[1:]:
        nbformat.write(run(Path(name)), name)
