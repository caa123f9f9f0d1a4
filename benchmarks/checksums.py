"""The share of the time that checksums take, in writing 0.8 GB and in reading it from the page cache."""

import tempfile
import time

import jax
import numpy as np
from jax.sharding import Mesh

import shardax as sx
from shardax.io.formats import checksums

ARRAYS, SHAPE, DEVICES = 24, (4096, 2048), 8


def main():
    jax.config.update("jax_num_cpu_devices", DEVICES)
    sample = np.random.default_rng(0).standard_normal(SHAPE, np.float32)
    mesh = Mesh(np.array(jax.devices()), ("fsdp",))
    tree = sx.shard({f"w{index}": sample for index in range(ARRAYS)}, sx.Flat("fsdp"), mesh=mesh)
    of_values, spent = checksums.of_values, []

    def timed(values):
        start = time.thread_time()
        try:
            return of_values(values)
        finally:
            spent.append(time.thread_time() - start)

    def write_records(folder):
        for rank in range(DEVICES):
            sx.records.write(f"{folder}/{rank}.safetensors", sx.records.take(tree, rank, save_id="a"))

    checksums.of_values = timed
    with tempfile.TemporaryDirectory() as root:
        jobs = {
            "sx.save": lambda: sx.save(f"{root}/orbax", tree, overwrite=True),
            "sx.restore": lambda: sx.restore(f"{root}/orbax", tree),
            "records, write": lambda: write_records(f"{root}/records"),
            "records, repartition": lambda: [
                sx.records.repartition(f"{root}/records", r, 3) for r in range(3)
            ],
            "records, load": lambda: sx.plan(tree, f"{root}/records").load(),
        }
        for name, job in jobs.items():
            job()
            spent.clear()
            start, used = time.perf_counter(), time.process_time()
            job()
            seconds, used = time.perf_counter() - start, time.process_time() - used
            # A write also waits for the disk.
            print(f"{name:22}{seconds:6.2f} s, checksums {sum(spent) / max(used, seconds):.1%}")


if __name__ == "__main__":
    main()
