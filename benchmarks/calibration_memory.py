"""The memory that calibrating Llama 70B takes on one H100. Every program is compiled for it, and none is run.

It needs the `fit` extra, and exits with 1 if the job does not fit. The calibration itself goes through all layers and
batches, with shapes for arrays, so what it keeps between programs is counted as it comes and goes.
"""

import argparse
import sys
import weakref

import jax
import numpy as np
from full_size import LLAMA_70B

import shardax as sx
from shardax.calibration.calibrate import calibrated
from shardax.calibration.devices import Devices
from shardax.calibration.rows import calibration_shape
from shardax.calibration.subject import Subject
from shardax.layouts.trees import flatten
from shardax.nn.selection import chosen_formats
from shardax.sizing.gpus import cuda_compiler, parse_gpus

GIB = 1 << 30


class Counted(jax.ShapeDtypeStruct):
    """An array that is not there, whose lifetime can be followed."""


class AbsentGpu(Devices):
    def __init__(self):
        super().__init__(sx.sizing.absent_mesh("1xH100"))
        self.held = {"device": 0, "host": 0}
        self.peak = dict(self.held)
        self.compiled = {}

    def hold(self, tree, memory="device"):
        def counted(array):
            nbytes = array.size * array.dtype.itemsize
            result = Counted(array.shape, array.dtype, sharding=self.replicated)
            self.add(memory, nbytes)
            weakref.finalize(result, self.add, memory, -nbytes)
            return result

        return jax.tree.map(counted, tree)

    def add(self, memory, nbytes):
        self.held[memory] += nbytes
        self.peak[memory] = max(self.peak[memory], self.held[memory])

    def run(self, jitted, *arguments, **static):
        arrays = [array for array in jax.tree.leaves(arguments) if isinstance(array, Counted)]
        if not arrays:
            return self.hold(jitted.eval_shape(*arguments, **static))
        key = (jitted, *static.items(), *((array.shape, array.dtype) for array in arrays))
        if key not in self.compiled:
            lowered = jitted.lower(*arguments, **static)
            self.compiled[key] = lowered.out_info, lowered.compile().memory_analysis()
        results, memory = self.compiled[key]
        during = memory.temp_size_in_bytes + memory.output_size_in_bytes - memory.alias_size_in_bytes
        self.add("device", during)
        self.add("device", -during - memory.alias_size_in_bytes)
        results = self.hold(results)
        self.add("device", memory.alias_size_in_bytes)  # until the donated arrays are dropped
        return results

    def to_host(self, arrays):
        return self.hold(arrays, "host")

    def to_device(self, arrays):
        return self.hold(arrays)

    def placed(self, rows):
        return self.hold(rows)

    def read(self, array):
        return np.zeros(array.shape)


def peak_bytes(config):
    """Returns the most bytes on the GPU and on the host, and the bytes of the packed model."""
    model = sx.models.abstract(config, dtype="bfloat16")
    leaves = flatten(model)[0]
    chosen = {index: own for index, own in enumerate(chosen_formats(model, leaves, sx.IQ4(), [])) if own}
    gpu = AbsentGpu()
    rows = np.zeros(calibration_shape(model), np.int32)
    with cuda_compiler(), jax.default_device(gpu.mesh.devices.flat[0]):
        subject = Subject(
            model, rows, None, {index: own.matrix for index, own in chosen.items()}, devices=gpu
        )
        subject.load = lambda index: gpu.hold(leaves[index].value)
        formats = {index: own.format for index, own in chosen.items()}
        packed = list(calibrated(subject, subject.batches, formats, with_drift=True))
    nbytes = sum(array.size * array.dtype.itemsize for _, parts in packed for array in parts.values())
    print(
        f"{len(rows)} rows of {rows.shape[1]:,} tokens, {len(packed)} matrices, {len(gpu.compiled)} programs"
    )
    return gpu.peak["device"], gpu.peak["host"], nbytes


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=LLAMA_70B["num_hidden_layers"])
    device, host, packed = peak_bytes(LLAMA_70B | {"num_hidden_layers": parser.parse_args().layers})
    usable = parse_gpus("H100")[1].usable_bytes
    print(
        f"GPU: at most {device / GIB:.1f} GiB of {usable / GIB:.1f}, with {packed / GIB:.1f} of packed weights"
    )
    print(f"Host: at most {host / GIB:.1f} GiB of activations")
    sys.exit(device > usable)
