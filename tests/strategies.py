"""Hypothesis strategies for shapes and the layouts that fit them."""

from hypothesis import strategies as st
from jax.sharding import PartitionSpec as P

import shardax as sx
from tests.meshes import mesh_of

shapes = st.lists(st.sampled_from([1, 2, 3, 4, 6, 7, 4, 6, 0]), max_size=3).map(tuple)


@st.composite
def layouts_for(draw, shape):
    """A spec, flat or ragged layout, and a mesh of up to eight devices."""
    tp, fsdp = draw(st.sampled_from([(1, 3), (2, 2), (1, 5), (2, 3), (1, 8), (2, 4), (3, 1), (1, 1)]))
    mesh = mesh_of(draw(st.booleans()), draw(st.integers(0, 8 - tp * fsdp)), tp=tp, fsdp=fsdp)
    axis = draw(st.sampled_from([a for a, size in enumerate(shape) if size % tp == 0] + [None]))
    spec = P() if axis is None else P(*[None] * axis, "tp")
    keep = draw(st.integers(0, min(len(shape), 1)))
    kind = draw(st.sampled_from(["flat", "ragged", "spec", "flat over both"]))
    if kind == "spec":
        return spec, mesh
    if kind == "flat over both":
        return sx.Flat(("fsdp", "tp"), keep=keep), mesh
    if kind == "flat":
        return sx.Flat("fsdp", keep=keep, within=spec), mesh
    units = draw(st.lists(st.integers(0, 3), min_size=fsdp, max_size=fsdp).filter(any))
    return sx.Ragged("fsdp", units, draw(st.sampled_from([1, 4, "row"])), keep=keep, within=spec), mesh
