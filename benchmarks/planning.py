"""Planning 25,000 to 100,000 tensors for 1,024 abstract devices, beside `json.loads` of their headers."""

import json
import tempfile
import time
from pathlib import Path

import jax
import jax.numpy as jnp
from jax.sharding import AbstractMesh

import shardax as sx

SHAPES = {"gate": (96, 64), "up": (96, 64), "down": (64, 96), "shared": (33, 64)}
EXPERTS = 250
RULES = {"layers.{i}.experts.{e}.*.kernel": sx.key("model.layers.{i}.mlp.experts.{e}.*_proj.weight").T}


def write_checkpoint(folder: Path, layers: int) -> list[bytes]:
    """One sparse file for each layer, as only the headers are ever read. Returns the headers."""
    headers = []
    for layer in range(layers):
        header, end = {}, 0
        for expert in range(EXPERTS):
            for name, shape in SHAPES.items():
                offsets = [end, end := end + 2 * shape[0] * shape[1]]
                key = f"model.layers.{layer}.mlp.experts.{expert}.{name}_proj.weight"
                header[key] = {"dtype": "BF16", "shape": shape, "data_offsets": offsets}
        headers.append(json.dumps(header, separators=(",", ":")).encode())
        with open(folder / f"{layer}.safetensors", "wb") as file:
            file.write(len(headers[-1]).to_bytes(8, "little") + headers[-1])
            file.truncate(file.tell() + end)
    return headers


def measure(layers: int) -> tuple[float, float, float]:
    """The seconds for `json.loads`, for opening and planning with the bytes of each device, and for each host's."""
    expert = {
        name: {"kernel": jax.ShapeDtypeStruct(shape[::-1], jnp.bfloat16)} for name, shape in SHAPES.items()
    }
    like = {"layers": [{"experts": [expert] * EXPERTS}] * layers}
    with tempfile.TemporaryDirectory() as folder:
        headers = write_checkpoint(Path(folder), layers)
        start = time.perf_counter()
        parsed = [json.loads(header) for header in headers]
        loaded = time.perf_counter()
        plan = sx.plan(like, folder, RULES, mesh=AbstractMesh((1024,), ("fsdp",)), layouts=sx.Flat("fsdp"))
        assert len(plan.device_bytes) == 1024 and len(plan) == sum(map(len, parsed))
        planned = time.perf_counter()
        plan.hosts(devices_per_host=8)
        return loaded - start, planned - loaded, time.perf_counter() - planned


def main() -> None:
    measure(1)  # imports
    print(f"{'tensors':>8}{'json.loads':>12}{'plan':>8}{'ratio':>8}{'µs each':>9}{'128 hosts':>11}")
    for layers in (25, 50, 100):
        loads, plan, hosts = (
            min(column) for column in zip(*(measure(layers) for _ in range(2)), strict=True)
        )
        count = layers * EXPERTS * len(SHAPES)
        print(
            f"{count:8}{loads:11.3f}s{plan:7.2f}s{plan / loads:8.1f}{plan / count * 1e6:9.1f}{hosts:10.2f}s"
        )


if __name__ == "__main__":
    main()
