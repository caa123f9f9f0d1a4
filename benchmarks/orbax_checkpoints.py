"""Saving and restoring 1.6 GB of evenly sharded state, beside stock Orbax."""

import shutil
import statistics
import tempfile
import time
from collections import defaultdict
from pathlib import Path

import jax
import numpy as np
import orbax.checkpoint as ocp
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P

import shardax as sx

ARRAYS, SHAPE = 48, (4096, 2048)
ROUNDS = 3


def mesh_of(world):
    return Mesh(np.array(jax.devices()[:world]), ("fsdp",))


def measure(folder, save, restores, sample):
    """The seconds of one save through a stock manager, and of each restore."""
    with ocp.CheckpointManager(folder) as manager:
        start = time.perf_counter()
        manager.save(0, args=save)
        seconds = {"blocking": time.perf_counter() - start}
        manager.wait_until_finished()
        seconds["save"] = time.perf_counter() - start
        for name, args in restores.items():
            start = time.perf_counter()
            restored = jax.block_until_ready(manager.restore(0, args=args))
            seconds[name] = time.perf_counter() - start
            assert np.array_equal(sx.unshard(restored["w0"]), sample)
            del restored
    shutil.rmtree(folder)
    return seconds


def main():
    jax.config.update("jax_num_cpu_devices", 8)
    sample = np.random.default_rng(0).standard_normal(SHAPE, np.float32)
    whole = {f"w{index}": sample for index in range(ARRAYS)}
    like = {name: jax.ShapeDtypeStruct(SHAPE, np.float32) for name in whole}
    flat = sx.Flat("fsdp")
    times = defaultdict(list)
    with tempfile.TemporaryDirectory() as root:
        for _ in range(ROUNDS):
            for who in ("orbax", "shardax"):
                tree = sx.shard(whole, P("fsdp") if who == "orbax" else flat, mesh=mesh_of(8))
                if who == "orbax":
                    save = ocp.args.StandardSave(tree)
                    restores = {
                        "restore": ocp.args.StandardRestore(sx.shard(like, P("fsdp"), mesh=mesh_of(8)))
                    }
                else:
                    save = sx.args.Save(tree)
                    worlds = {"restore": 8, "restore on 3": 3}
                    restores = {
                        name: sx.args.Restore(like, mesh=mesh_of(n), layouts=flat)
                        for name, n in worlds.items()
                    }
                for name, seconds in measure(Path(root) / who, save, restores, sample).items():
                    times[who, name].append(seconds)
                del tree, save
    median = {key: statistics.median(seconds) for key, seconds in times.items()}
    print(f"{ARRAYS * sample.nbytes / 1e9:.1f} GB on 8 devices, median of {ROUNDS}")
    for name in ("save", "blocking", "restore"):
        theirs, ours = median["orbax", name], median["shardax", name]
        print(f"  {name:9} Orbax {theirs:.3f} s, shardax {ours:.3f} s, ratio {ours / theirs:.2f}")
    fewer, same = median["shardax", "restore on 3"], median["shardax", "restore"]
    print(f"  restore from 8 to 3: {fewer:.3f} s, {fewer / same:.2f} times that from 8 to 8")


if __name__ == "__main__":
    main()
