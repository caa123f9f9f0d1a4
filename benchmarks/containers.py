"""The load of `loading.py` from a `torch.save` file and from a DCP folder, against the same tensors in safetensors.

`containers.py FOLDER` keeps those files in FOLDER, for the next run.
"""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from huggingface_hub import snapshot_download
from loading import MODEL

import shardax as sx

HERE = Path(__file__).parent
ROUNDS = 2  # the formats take turns, so that a slow spell of the machine does not fall on one


def main(folder: Path) -> None:
    source = Path(snapshot_download(MODEL, allow_patterns=["model*.safetensors*", "config.json"]))
    if not (folder / "dcp").exists():
        subprocess.run(
            [os.environ["SHARDAX_PEERS_PYTHON"], HERE / "containers_peer.py", source, folder], check=True
        )
        os.sync()
    size = sum(view.size * view.dtype.itemsize for view in sx.open(source).values())
    paths = {"safetensors": source, "torch.save": folder / "model.pt", "DCP of 4 ranks": folder / "dcp"}
    runs: dict[str, list[dict[str, float]]] = {name: [] for name in paths}
    for _ in range(ROUNDS):
        for name, path in paths.items():
            runs[name].append(
                json.loads(subprocess.check_output([sys.executable, HERE / "loading.py", "shardax", path]))
            )
    seconds = {name: min(run["seconds"] for run in own) for name, own in runs.items()}
    print(f"{'':16}{'seconds':>8}{'/ safetensors':>15}{'peak - result':>15}{'read / needed':>15}")
    for name, own in runs.items():
        extra = f"{(max(run['peak'] for run in own) - size) / 1e6:.0f} MB"
        print(
            f"{name:16}{seconds[name]:8.2f}{seconds[name] / seconds['safetensors']:15.2f}{extra:>15}"
            f"{own[0]['read'] / size:15.3f}"
        )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(Path(sys.argv[1] if len(sys.argv) > 1 else temporary))
