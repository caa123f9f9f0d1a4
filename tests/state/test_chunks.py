import math

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax.sharding import AbstractMesh

import shardax as sx
from shardax.io.formats.orbax.chunk_grid import plan_chunks
from shardax.layouts.flat_array import placement_of
from tests.strategies import layouts_for, shapes


def planned(shape, layout, mesh, devices_per_process):
    placement = placement_of(sx.shard(jax.ShapeDtypeStruct(shape, np.float32), layout, mesh=mesh))
    return plan_chunks(placement, 4, tuple(rank // devices_per_process for rank in range(mesh.size)))


@settings(max_examples=150)
@given(st.data())
def test_each_chunk_has_one_writer_and_the_fragments_cover_the_array_once(data):
    shape = data.draw(shapes)
    grid, chunks = planned(shape, *data.draw(layouts_for(shape)), data.draw(st.integers(1, 3)))
    covered = np.zeros(shape, int)
    for chunk in chunks:
        assert all(offset % size == 0 for offset, size in zip(chunk.box.offsets, grid, strict=True))
        assert sum(fragment.box.size for fragment in chunk.fragments) == chunk.box.size
        assert chunk.writer in {fragment.process for fragment in chunk.fragments}
        for fragment in chunk.fragments:
            covered[fragment.box.slices] += 1
    assert (covered == 1).all()
    assert len({chunk.box.offsets for chunk in chunks}) == len(chunks)


@pytest.mark.parametrize(
    ("shape", "world", "share"),
    [
        ((4096, 4096), 8, 0),
        ((49155, 1024), 8, 1 / 16),
        ((151936, 8192), 250, 1 / 16),
        ((3, 2**31 + 1), 64, 1 / 16),
    ],
)
def test_only_the_ends_of_shards_travel_and_chunks_stay_large(shape, world, share):
    grid, chunks = planned(shape, sx.Flat("fsdp"), AbstractMesh((world,), ("fsdp",)), 1)
    sent = sum(f.box.size for chunk in chunks for f in chunk.fragments if f.process != chunk.writer)
    assert sent <= share * math.prod(shape)
    assert 1 << 20 <= 4 * math.prod(grid) <= 8 << 20
