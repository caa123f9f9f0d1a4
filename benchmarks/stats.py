"""The statistics of a 2.7 GB checkpoint beside safetensors with NumPy, and the views of 100,000 tensors.

Each contender runs in a process of its own, so that its peak memory is its alone.
"""

import json
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import ml_dtypes  # noqa: F401  # which lets safetensors read bfloat16
import numpy as np
import safetensors
import safetensors.numpy
from huggingface_hub import snapshot_download

import shardax as sx

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
RUNS = 2


def with_numpy(folder):
    """The same statistics as a user would write them, one whole tensor at a time."""
    found = {}
    for path in Path(folder).glob("*.safetensors"):
        with safetensors.safe_open(path, "numpy") as file:
            for name in file.keys():  # noqa: SIM118
                values = file.get_tensor(name).astype(np.float32)
                flat = values.reshape(-1, values.shape[-1])
                squares = np.einsum("ij,ij->i", flat, flat).sum(dtype=np.float64)
                counts = [np.count_nonzero(mask) for mask in (np.isnan(flat), np.isinf(flat), flat == 0)]
                column = np.abs(flat).max(axis=0).argmax()
                histogram = np.bincount(flat.view(np.uint32).ravel() >> 23 & 0xFF)[1:]  # by exponent
                figures = [np.sqrt(squares / flat.size), flat.min(), flat.max(), column, histogram.max()]
                found[name] = counts + figures
    return found


def with_shardax(folder):
    return {
        name: [
            t.nans,
            t.infinities,
            t.zeros,
            t.rms,
            t.min,
            t.max,
            t.channels[-1][0][0],
            max(t.histogram.values()),
        ]
        for name, t in sx.stats(folder).items()
    }


def measure(name, folder):
    contender = globals()[name]
    if contender is with_shardax:
        sx.stats({"imports": np.ones(1)})
    start = time.perf_counter()
    found = contender(folder)
    seconds = time.perf_counter() - start
    peak = 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    print(json.dumps([seconds, peak, [list(map(float, found[key])) for key in sorted(found)]]))


def many_tensors():
    rng = np.random.default_rng(0)
    names = [f"model.layers.{i}.mlp.experts.{e}.up_proj.weight" for i in range(200) for e in range(500)]
    with tempfile.TemporaryDirectory() as folder:
        tensors = {name: rng.normal(size=(4, 8)).astype(np.float32) for name in names}
        safetensors.numpy.save_file(tensors, f"{folder}/model.safetensors")
        sx.show(sx.open({"imports": np.ones(1)}))
        start = time.perf_counter()
        checkpoint = sx.open(folder)
        print(f"100,000 tensors: opened in {time.perf_counter() - start:.2f} s")
        print_view("checkpoint", checkpoint)
        print_view("statistics", sx.stats(checkpoint))


def print_view(what, value):
    start = time.perf_counter()
    markup = value._repr_html_()
    print(
        f"  the {what}: {time.perf_counter() - start:.2f} s, {len(markup) / 1e6:.2f} MB of HTML", flush=True
    )


def main():
    folder = snapshot_download(MODEL, allow_patterns=["*.safetensors", "*.json"])
    runs = {"with_shardax": [], "with_numpy": []}
    for _ in range(RUNS):
        for name, results in runs.items():
            command = [sys.executable, __file__, name, folder]
            results.append(json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout))
    ours, theirs = (min(results) for results in runs.values())
    np.testing.assert_allclose(ours[2], theirs[2], rtol=1e-4)
    print(f"{MODEL}: shardax {ours[0]:.2f} s and {ours[1] / 1e6:.0f} MB at most")
    print(
        f"  safetensors with NumPy {theirs[0]:.2f} s and {theirs[1] / 1e6:.0f} MB, ratio {theirs[0] / ours[0]:.2f}"
    )
    many_tensors()


if __name__ == "__main__":
    measure(*sys.argv[1:]) if sys.argv[1:] else main()
