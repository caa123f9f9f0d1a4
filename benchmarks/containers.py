"""The load of `loading.py` from a `torch.save` file and from a DCP folder, against the same tensors in safetensors.

`containers.py FOLDER` keeps those files in FOLDER, for the next run.
"""

import gc
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import jax
from huggingface_hub import snapshot_download
from loading import DEVICES, MODEL, abstract

import shardax as sx

HERE = Path(__file__).parent
ROUNDS = 7  # the formats take turns, so that a slow spell of the machine does not fall on one


def timed(like: Any, source: Path) -> tuple[float, float]:
    """The seconds and the CPU seconds of opening, planning and loading."""
    gc.collect()
    start, cpu = time.perf_counter(), time.process_time()
    tree = jax.block_until_ready(sx.plan(like, source).load())
    seconds = time.perf_counter() - start, time.process_time() - cpu
    del tree
    return seconds


def main(folder: Path) -> None:
    jax.config.update("jax_num_cpu_devices", DEVICES)
    source = Path(snapshot_download(MODEL, allow_patterns=["model*.safetensors*", "config.json"]))
    if not (folder / "dcp").exists():
        writer = HERE / "containers_peer.py"
        subprocess.run([os.environ["SHARDAX_PEERS_PYTHON"], writer, source, folder], check=True)
        os.sync()
    size = sum(view.size * view.dtype.itemsize for view in sx.open(source).values())
    paths = {"safetensors": source, "torch.save": folder / "model.pt", "DCP of 4 ranks": folder / "dcp"}
    like = abstract(source)
    rounds = [{name: timed(like, path) for name, path in paths.items()} for _ in range(ROUNDS)]
    best = {name: [min(runs[name][clock] for runs in rounds) for clock in range(2)] for name in paths}
    base, base_cpu = best["safetensors"]
    print(
        f"{'':16}{'seconds':>8}{'/ safetensors':>15}{'in CPU time':>13}{'peak - result':>15}{'read / needed':>15}"
    )
    for name, (seconds, cpu) in best.items():
        # Peak memory needs a process of its own.
        facts = json.loads(
            subprocess.check_output([sys.executable, HERE / "loading.py", "shardax", paths[name]])
        )
        print(
            f"{name:16}{seconds:8.2f}{seconds / base:15.2f}{cpu / base_cpu:13.2f}"
            f"{(facts['peak'] - size) / 1e6:12.0f} MB{facts['read'] / size:15.3f}"
        )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(Path(sys.argv[1] if len(sys.argv) > 1 else temporary))
