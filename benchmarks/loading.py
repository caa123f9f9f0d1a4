"""Loading and exporting a 2.7 GB checkpoint on 8 devices, beside a plain read and two other loaders.

Each contender runs in a process of its own, so that its peak memory is its alone.
"""

import gc
import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import jax
import numpy as np
import safetensors
from huggingface_hub import snapshot_download
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import shardax as sx

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
DEVICES = 8
RUNS = 5  # the least counts: on a virtual machine, memory that is touched for the first time is far slower


def abstract(folder: Path, transposed: bool = False) -> dict[str, jax.ShapeDtypeStruct]:
    """Each tensor, split along the first axis that the devices divide."""
    mesh = Mesh(np.array(jax.devices()), ("x",))
    like = {}
    for key, view in sx.open(folder).items():
        shape = (*view.shape[:-2], *view.shape[:-3:-1]) if transposed else view.shape
        axis = next(axis for axis, size in enumerate(shape) if size % DEVICES == 0)
        like[key] = jax.ShapeDtypeStruct(
            shape, view.dtype, sharding=NamedSharding(mesh, P(*[None] * axis, "x"))
        )
    return like


def plain_read(folder: Path) -> Callable[[], Any]:
    tensors = [tensor for view in sx.open(folder).values() for tensor in view.tensors]

    def read(tensor: Any) -> np.ndarray:
        buffer = np.empty(tensor.nbytes, np.uint8)
        with open(tensor.file, "rb", buffering=0) as file:
            file.seek(tensor.byte_range[0])
            file.readinto(buffer)
        return buffer

    return lambda: list(ThreadPoolExecutor(2).map(read, tensors))


def shardax(folder: Path, transposed: bool = False, **options: Any) -> Callable[[], Any]:
    like = abstract(folder, transposed)
    axes = {2: (1, 0), 3: (0, 2, 1)}
    rules = {key: sx.key(key).transpose(axes[x.ndim]) for key, x in like.items() if transposed and x.ndim > 1}
    sx.plan(like, folder, rules)  # imports

    def load() -> Any:
        plan = sx.plan(like, folder, rules, **options)
        tree = plan.load()
        FACTS["read"] = plan.checkpoint.bytes_read
        return tree

    return load


def flat(folder: Path) -> Callable[[], Any]:
    return shardax(folder, transposed=True, layouts=sx.Flat("x"))


def safetensors_and_device_put(folder: Path) -> Callable[[], Any]:
    like = abstract(folder)

    def load() -> Any:
        tree = {}
        for path in folder.glob("*.safetensors"):
            with safetensors.safe_open(path, "np") as file:
                keys = file.keys()
                tree |= {key: jax.device_put(file.get_tensor(key), like[key].sharding) for key in keys}
        return tree

    return load


def orbax(folder: Path) -> Callable[[], Any]:
    from orbax.checkpoint import v1 as ocp

    like = abstract(folder)

    def load() -> Any:
        context = ocp.Context()
        context.checkpoint_layout = ocp.options.CheckpointLayout.SAFETENSORS
        with context:
            return ocp.load(folder, like)

    return load


def export(folder: Path) -> Callable[[], Any]:
    like = abstract(folder, transposed=True)
    rules = {k: sx.key(k).transpose(*range(x.ndim - 2), -1, -2) for k, x in like.items() if x.ndim > 1}
    plan = sx.plan(like, folder, rules, layouts=sx.Flat("x"))

    def load_and_export() -> None:
        with tempfile.TemporaryDirectory() as out:
            plan.export(plan.load(), out)

    return load_and_export


CONTENDERS: dict[str, Callable[[Path], Callable[[], Any]]] = {
    "plain readinto, 2 threads": plain_read,
    "shardax": shardax,
    "shardax, kernels transposed": lambda folder: shardax(folder, transposed=True),
    "shardax, transposed and flat": flat,
    "safetensors + device_put": safetensors_and_device_put,
    "Orbax's safetensors loader": orbax,
    "shardax, load and export": export,
}
FACTS: dict[str, float] = {}


def peak_bytes() -> int:
    """Linux only. Unlike `getrusage`, it does not start from the peak of the parent process."""
    lines = Path("/proc/self/status").read_text().splitlines()
    return 1024 * int(next(line for line in lines if line.startswith("VmHWM")).split()[1])


def measure(name: str, folder: Path) -> None:
    jax.config.update("jax_num_cpu_devices", DEVICES)
    run = CONTENDERS[name](folder)
    jax.devices()
    before = peak_bytes()
    seconds = []
    for _ in range(1 if "export" in name else RUNS):
        start = time.perf_counter()
        result = jax.block_until_ready(run())
        seconds.append(time.perf_counter() - start)
        FACTS.setdefault("peak", peak_bytes() - before)
        del result
        gc.collect()
    print(json.dumps(FACTS | {"seconds": min(seconds)}))


def main() -> None:
    folder = Path(snapshot_download(MODEL, allow_patterns=["model*.safetensors*", "config.json"]))
    size = sum(len(buffer) for buffer in plain_read(folder)())  # this also warms the page cache
    print(f"{MODEL}: {size / 1e9:.2f} GB on {DEVICES} devices, jax {jax.__version__}")
    print(f"{'':32}{'seconds':>8}{'/ plain':>9}{'peak - result':>15}{'read / needed':>15}")
    plain = None
    for name in CONTENDERS:
        output = subprocess.run(
            [sys.executable, __file__, name, folder], stdout=subprocess.PIPE, check=True
        ).stdout
        facts = json.loads(output)
        plain = plain or facts["seconds"]
        read = f"{facts['read'] / size:.3f}" if "read" in facts else ""
        extra = f"{(facts['peak'] - size) / 1e6:.0f} MB"
        print(
            f"{name:32}{facts['seconds']:8.2f}{facts['seconds'] / plain:9.2f}{extra:>15}{read:>15}",
            flush=True,
        )


if __name__ == "__main__":
    measure(sys.argv[1], Path(sys.argv[2])) if len(sys.argv) > 1 else main()
