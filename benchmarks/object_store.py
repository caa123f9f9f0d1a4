"""Loading from and exporting to an S3 server on this machine that answers each request 30 ms late.

The peer is the client's own parallel transfer of the same objects, at the best of several settings.
"""

import os
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import obstore
from jax.sharding import Mesh
from obstore.store import S3Store

import shardax as sx

sys.path.insert(0, str(Path(__file__).parent.parent))
from tests.s3_server import BUCKET, served

DELAY, LAYERS, WIDTH = 0.03, 12, 2048
URL = f"s3://{BUCKET}/model"


def weights():
    random = np.random.default_rng(0)
    shapes = {"qkv": (3 * WIDTH // 2, WIDTH), "o": (WIDTH, WIDTH), "up": (2 * WIDTH, WIDTH)}
    shapes |= {"down": (WIDTH, 2 * WIDTH), "norm": (WIDTH,)}
    return {
        f"{layer}.{name}": random.integers(0, 2**14, shape, np.uint16).view(jnp.bfloat16)
        for layer in range(LAYERS)
        for name, shape in shapes.items()
    }


def best(relay, call, repeats=3):
    """The shortest time, and the bytes that the server sent in a run."""
    times = []
    for _ in range(repeats):
        before, start = relay.bytes_served, time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return min(times), relay.bytes_served - before


def download(part_bytes, threads):
    store = S3Store(BUCKET, client_options={"allow_http": True})
    objects = [
        found for found in obstore.list(store, "model").collect() if found["path"].endswith(".safetensors")
    ]
    parts = [
        (o["path"], at, min(at + part_bytes, o["size"]))
        for o in objects
        for at in range(0, o["size"], part_bytes)
    ]
    with ThreadPoolExecutor(threads) as pool:
        return list(
            pool.map(lambda part: obstore.get_range(store, part[0], start=part[1], end=part[2]), parts)
        )


def main():
    jax.config.update("jax_num_cpu_devices", 8)
    tensors, mesh = weights(), Mesh(np.array(jax.devices()), ("fsdp",))
    nbytes = sum(tensor.nbytes for tensor in tensors.values())
    like = {key: jax.ShapeDtypeStruct(tensor.shape, tensor.dtype) for key, tensor in tensors.items()}
    transposed = {
        key: jax.ShapeDtypeStruct(tensor.shape[::-1], tensor.dtype) for key, tensor in tensors.items()
    }
    flat = {"mesh": mesh, "layouts": sx.Flat("fsdp")}
    with served() as relay:
        os.environ.update(relay.environment)
        relay.delay = DELAY
        plan, store = sx.plan(like, tensors, **flat), S3Store(BUCKET, client_options={"allow_http": True})
        model, whole = plan.load(), b"".join(tensor.tobytes() for tensor in tensors.values())
        uploaded, _ = best(relay, lambda: obstore.put(store, "peer", whole, chunk_size=8 << 20), 2)
        exported, _ = best(relay, lambda: plan.export(model, URL), 2)
        peer = min(
            best(relay, lambda s=s, n=n: download(s << 20, n), 2)[0] for s, n in ((4, 32), (8, 16), (32, 8))
        )
        halves = {"mesh": jax.sharding.AbstractMesh((2,), ("fsdp",)), "layouts": sx.Flat("fsdp")}
        loads = {
            "load": (lambda: sx.plan(like, URL, **flat).load(), nbytes),
            "load, transposed": (
                lambda: sx.plan(transposed, URL, {"*": sx.key("*").T}, **flat).load(),
                nbytes,
            ),
            "load one host's half": (lambda: sx.plan(like, URL, **halves).local(1).load(), nbytes // 2),
        }
        print(f"{nbytes / 1e6:.0f} MB in {len(tensors)} tensors; obstore downloads it in {peer:.2f} s")
        for name, (call, needed) in loads.items():
            seconds, served_bytes = best(relay, call)
            print(
                f"{name}: {seconds:.2f} s, {seconds / peer:.2f} times that; "
                f"{served_bytes / needed:.3f} times the bytes needed"
            )
        print(f"export: {exported:.2f} s, {exported / uploaded:.2f} times obstore's upload of one object")


if __name__ == "__main__":
    main()
