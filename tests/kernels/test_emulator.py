"""The emulator notices what would go wrong on a GPU only now and then."""

import dataclasses
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import shardax as sx
from shardax.kernels.mosaic import launcher
from shardax.kernels.problems import Tiles
from shardax.kernels.product_case import ProductCase
from shardax.kernels.ptx.builder import At, Kernel, ThreadCode
from shardax.kernels.ptx.emulator import emulate
from shardax.kernels.ptx.memories import SharedMemory
from shardax.kernels.ptx.registers import EmulationFault

ORDERING = re.compile(r"wait|fence|commit_group|bar\.sync|mbarrier\.(init|arrive)")
PIPELINES = [
    ProductCase.of("decode", Tiles(8, 64, 64, 2, 2), sx.Affine(), (3, 192, 64)),
    ProductCase.of("prefill", Tiles(32, 32, 128, 2), sx.Affine(), (32, 128, 128)),
    ProductCase.of("hopper", Tiles(16, 64, 128, 2), sx.Affine(), (16, 256, 128)),
]


def last_launch(case, monkeypatch):
    """The arguments of `emulate` for the kernel of `case`."""
    launches = []

    def run(_, kernel, operands, results):
        launches.append((kernel, results, *jax.tree.leaves(operands)))
        return emulate(*launches[-1])

    monkeypatch.setattr(launcher, "_run", run)
    case.by_kernel(*case.operands(), interpret=True)
    return launches[-1]


@pytest.mark.parametrize("case", PIPELINES, ids=lambda case: case.kernel)
def test_kernel_faults_without_any_one_of_its_waits_fences_and_barriers(case, monkeypatch):
    kernel, *arguments = last_launch(case, monkeypatch)
    lines = kernel.text.splitlines()
    places = [place for place, line in enumerate(lines) if ORDERING.search(line)]
    assert len(places) >= 4
    for place in places:
        # A wait that repeats until it succeeds goes together with its branch.
        rest = lines[:place] + lines[place + 1 + ("try_wait" in lines[place]) :]
        with pytest.raises(EmulationFault):
            emulate(dataclasses.replace(kernel, text="\n".join(rest)), *arguments)
            pytest.fail(f"nothing was noticed without `{lines[place]}`")


@pytest.mark.parametrize("format", [sx.Affine(), sx.Int8()], ids=str)
@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float32])
def test_no_read_of_a_stage_has_a_bank_conflict(format, dtype, monkeypatch):
    passes, read = [], SharedMemory.read

    def counted(self, warps, places, time=None):
        for together in places[:32].reshape(max(1, places.shape[1] // 4), -1):  # 128 bytes are read at once
            passes.append(np.bincount(np.unique(together // 4) % 32).max())
        return read(self, warps, places, time)

    monkeypatch.setattr(SharedMemory, "read", counted)
    last_launch(ProductCase.of("decode", Tiles(16, 64, 128, 2), format, (16, 64, 128), dtype), monkeypatch)
    assert set(passes) == {1}


def run(body, *operands):
    """What 128 threads write, where `body` takes a thread's index and the address of its own result."""
    p = ThreadCode()
    thread = p.copy("%tid.x")
    body(p, thread, p.argument(len(operands)).advanced(thread, 4))
    result = jax.ShapeDtypeStruct((128,), np.float32)
    return emulate(Kernel("test", p.text(), 1, 128, 512), [result], *operands)[0].view(np.uint32)


@given(st.integers(1, 2**31 - 1), st.integers(0, 2**31 - 128))
def test_division_by_a_constant_is_exact(divisor, start):
    found = run(lambda p, thread, own: p.emit("st.global.b32", At(own), (thread + start) // divisor))
    np.testing.assert_array_equal(found, (start + np.arange(128)) // divisor)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (lambda p, thread, own: p.load("global", At(own, 4), 1), "leaves its 512 bytes"),
        (lambda p, thread, own: p.load("global", At(own, 2), 1), "not aligned"),
        (lambda p, thread, own: p.emit("st.global.b32", At(p.argument(0)), thread), "another store"),
        (lambda p, thread, own: p.load("shared", At(p.copy("$1") + thread * 8), 1), "leaves"),
        (lambda p, thread, own: p.emit("bar.sync", 0, when=thread < 5), "branched away"),
        (lambda p, thread, own: p.emit("bar.sync", 1, 256), "waits for another"),
    ],
)
def test_undefined_behaviour_is_a_fault(body, message):
    with pytest.raises(EmulationFault, match=message):
        run(body)
