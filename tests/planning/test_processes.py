from pathlib import Path

import jax
import numpy as np
import pytest
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P

import shardax as sx
from tests.files import numbered, saved, stored
from tests.processes import run_processes

SCHEMES = Path(__file__).parent.parent / "fixtures/schemes"


def load_and_export(source, out):
    mesh = Mesh(np.array(jax.devices()), ("x",))
    like = {key: jax.ShapeDtypeStruct(view.shape, view.dtype) for key, view in sx.open(source).items()}
    plan = sx.plan(like, source, mesh=mesh, layouts={"norm": P(), "odd": sx.Flat("x"), "*": P("x")})
    plan.export(plan.load(), Path(out) / "rows", shard_bytes=100_000)
    read, host = plan.checkpoint.bytes_read, plan.hosts()[jax.process_index()]

    like = {key: jax.ShapeDtypeStruct(x.shape[::-1], x.dtype) for key, x in like.items()}
    plan = sx.plan(like, source, {"*": sx.key("*").T}, mesh=mesh, layouts=sx.Ragged("x", (3, 1, 0, 2)))
    plan.export(plan.load(), Path(out) / "turned")

    like = {"w": jax.ShapeDtypeStruct((192, 96), np.float32)}
    plan = sx.plan(
        like, SCHEMES / "awq", {"w": sx.key("proj.weight").T}, mesh=mesh, layouts=sx.Ragged("x", (1, 2, 3, 1))
    )
    plan.export(plan.load(), Path(out) / "awq")
    return read, host.fetched


@pytest.mark.slow
def test_two_processes_each_read_their_half_and_write_one_whole_export(tmp_path):
    tensors = {"a": numbered(256, 128), "b": numbered(512, 96), "odd": numbered(101, 7), "norm": numbered(16)}
    source = saved(tmp_path / "source", tensors)
    total = sum(tensor.nbytes for tensor in tensors.values())
    for read, planned in run_processes(load_and_export, source, tmp_path):
        assert read == planned == pytest.approx(total / 2, rel=0.001)
    assert stored(tmp_path / "rows") == stored(tmp_path / "turned") == stored(source)
    assert stored(tmp_path / "awq") == stored(SCHEMES / "awq")
