"""Two real processes with two devices each."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

import shardax as sx
from tests.meshes import mesh_of
from tests.processes import run_processes
from tests.training.odd_models import assert_close, logical, ragged
from tests.training.runs import assert_padding_is_zero, in_shards, on_one_device

pytestmark = pytest.mark.slow

FLAT = sx.Flat("fsdp")


def train_together(folder):
    mesh = mesh_of(fsdp=4)
    for name, layout in {"adamw": FLAT, "adafactor": ragged(4), "muon": FLAT}.items():
        run = in_shards(name, layout, mesh)
        assert_padding_is_zero(run)
        np.savez(f"{folder}/{name}-{jax.process_index()}.npz", **logical(run))


def test_ten_steps_on_two_processes_match_one_device(tmp_path):
    run_processes(train_together, tmp_path)
    for name in ("adamw", "adafactor", "muon"):
        for process in range(2):
            with np.load(tmp_path / f"{name}-{process}.npz") as run:
                assert_close(dict(run), logical(on_one_device(name)))


def refusals():
    """What each way of passing rows and weights gives, when the first process has other ones than the second."""
    mesh, across, rank = mesh_of(fsdp=4), mesh_of(fsdp=2, tp=2), jax.process_index()
    turned = jax.sharding.Mesh(across.devices.T, ("fsdp", "tp"))  # so that both processes hold every row
    params, own = (
        sx.shard({"w": np.ones(4, np.float32)}, FLAT, mesh=mesh),
        np.arange(4, dtype=np.float32) + 10 * rank,
    )
    gradients = sx.value_and_grad(lambda params, x: x.mean() * params["w"].mean())

    def in_mesh():
        with jax.set_mesh(mesh):
            return jax.jit(lambda params, x: gradients(params, 2 * x))(params, own)[0]

    cases = {
        "own rows": lambda: jax.jit(gradients)(params, own)[0],
        "own rows, computed on under a mesh": in_mesh,
        "own rows, eagerly": lambda: gradients(params, own)[0],
        "equal rows, eagerly": lambda: gradients(params, np.ones(4, np.float32))[0],
        "rows made in the step": lambda: jax.jit(lambda params: gradients(params, jnp.ones(4)))(params)[0],
        "global rows": lambda: jax.jit(gradients)(params, sx.global_batch(own, mesh))[0],
        "own weights": lambda: sx.shard({"w": own}, FLAT, mesh=mesh),
        "fewer rows": lambda: sx.global_batch(own[: 2 + 2 * rank], mesh),
        "other replicas": lambda: sx.global_batch(own, turned, "fsdp"),
        "equal replicas": lambda: sx.global_batch(own - 10 * rank, turned, "fsdp").sum(),
    }
    found = {}
    for name, case in cases.items():
        try:
            found[name] = float(case().addressable_data(0))
        except sx.ShardaxError as error:
            found[name] = "sx.global_batch" in str(error) and "refused"
    return found


def test_what_differs_between_hosts_where_it_must_agree_is_refused_in_all():
    right = {"equal rows, eagerly": 1, "rows made in the step": 1, "global rows": 6.5, "equal replicas": 6}
    first, second = run_processes(refusals)
    assert first == second == dict.fromkeys(first, "refused") | right


def move_together():
    array = np.arange(7 * 12, dtype=np.float32).reshape(7, 12)
    stops = [
        (FLAT, mesh_of(fsdp=4)),
        (P(None, "tp"), mesh_of(tp=4)),
        (ragged(3), mesh_of(first=1, fsdp=3)),
        (sx.Flat("fsdp", within=P(None, "tp")), mesh_of(True, tp=2, fsdp=2)),
        (sx.Flat("fsdp", keep=1), mesh_of(fsdp=3)),
        (P(), mesh_of(fsdp=4)),
    ]
    moved = array
    for layout, mesh in stops:
        moved = sx.shard(moved, layout, mesh=mesh)
        (ours,), (direct,) = jax.tree.leaves(moved), jax.tree.leaves(sx.shard(array, layout, mesh=mesh))
        assert not ours.is_fully_addressable
        for shard, wanted in zip(ours.addressable_shards, direct.addressable_shards, strict=True):
            np.testing.assert_array_equal(shard.data, wanted.data)
    return np.asarray(moved).ravel().tolist()


def test_shard_moves_an_array_between_layouts_and_meshes_across_processes():
    assert run_processes(move_together) == [list(range(84))] * 2
