import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from shardax.sizing.gpus import compiler_folder

ROOT = Path(__file__).parent.parent
NEEDS_COMPILER = [
    pytest.mark.sass,
    pytest.mark.extended,
    pytest.mark.skipif(compiler_folder() is None, reason="needs the `fit` extra"),
]
MARKS = {"fit": NEEDS_COMPILER} | dict.fromkeys(("inspect", "lora", "port"), (pytest.mark.extended,))
NOTEBOOKS = [
    pytest.param(path, id=path.stem, marks=MARKS.get(path.stem, ()))
    for path in sorted((ROOT / "notebooks").glob("*.ipynb"))
]


def kinds_of_output(path):
    cells = [cell for cell in json.loads(path.read_text())["cells"] if cell["cell_type"] == "code"]
    return [
        {output["output_type"] for output in cell["outputs"] if output.get("name") != "stderr"}
        for cell in cells
    ]


@pytest.mark.slow
@pytest.mark.parametrize("path", NOTEBOOKS)
def test_a_notebook_runs_and_is_stored_with_its_outputs(path, tmp_path):
    copy = Path(shutil.copy(path, tmp_path))
    subprocess.run([sys.executable, ROOT / "tools/run_notebooks.py", copy], check=True)
    assert kinds_of_output(copy) == kinds_of_output(path)
