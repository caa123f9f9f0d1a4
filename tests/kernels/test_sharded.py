import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import shardax as sx
from shardax.errors import LayoutError
from shardax.kernels import grouped_matmul
from shardax.kernels.matmul import matmul_transposed
from shardax.kernels.trust.samples import (
    exact_product,
    exact_values,
    random_packed,
    relative_error,
    tolerance,
)
from shardax.quant.formats import FP8, NVFP4, Integer
from tests.meshes import mesh_of

both_kinds = pytest.mark.parametrize("explicit", [False, True], ids=["auto", "explicit"])
SIZES = np.array([3, 0, 5, 2])
few_and_many = pytest.mark.parametrize(
    ("rows", "sizes"), [(4, np.array([1, 0, 2, 0])), (12, SIZES)], ids=["fused", "looped"]
)


def normal(*shape, dtype=np.float32):
    return np.random.default_rng(shape).standard_normal(shape).astype(dtype)


def split(w, mesh, *spec):
    return sx.shard({"w": w}, P(*spec), mesh=mesh)["w"]


def moved(compiled):
    """The dtype and shape of everything that a collective returns."""
    lines = re.findall(
        r"= (.*?) (?:all-gather|all-to-all|all-reduce|collective-permute)\S*\(", compiled.as_text()
    )
    found = re.findall(r"(\w+)\[([\d,]*)\]", " ".join(lines))
    return [(dtype, tuple(int(n) for n in sizes.split(",") if n)) for dtype, sizes in found]


def check_with_gradient(product, x, w, dense, sizes=None):
    """The product and its input gradient are right, and no collective is as large as a weight's share."""
    cotangent = normal(*x.shape[:-1], dense.shape[-1], dtype=x.dtype)

    def loss(x, w):
        y = product(x, w)
        return (y * cotangent).sum(), y

    compiled = jax.jit(jax.grad(loss, has_aux=True)).lower(x, w).compile()
    gradient, y = compiled(x, w)
    assert relative_error(y, exact_product(x, dense, sizes)) < tolerance(x.dtype)
    assert relative_error(gradient, exact_product(cotangent, dense.mT, sizes)) < tolerance(x.dtype)
    assert moved(compiled)  # one direction or the other has a sum over devices
    for dtype, shape in moved(compiled):
        assert dtype in ("f32", "bf16")
        assert np.prod(shape) <= max(x.size, cotangent.size)
    return y


@both_kinds
@pytest.mark.parametrize(
    ("format", "inputs", "extras", "spec", "rows"),
    [
        (sx.Affine(), 256, {}, (None, "tp"), 2),
        (sx.Affine(), 256, {}, ("tp", "dp"), 6),
        (sx.Affine(4, 128), 384, {}, ("tp", None), 2),
        (sx.Affine(3, 128), 384, {}, ("dp", None), 6),
        (sx.Int8(), 256, {}, (("dp", "tp"), None), 6),
        (FP8(128), 192, {}, ("dp", None), 6),
        (Integer(4, 128, symmetric=False), 384, {"order": True}, ("tp", None), 2),
        (NVFP4(), 256, {"divisor": True}, ("dp", "tp"), 6),
    ],
    ids=["outputs", "both", "cut-group", "cut-3-bit", "channel", "short-group", "order", "divisor"],
)
def test_split_weight_gives_the_product_and_is_never_gathered(explicit, format, inputs, extras, spec, rows):
    w = random_packed((inputs, 72), format, **extras)
    on_mesh = split(w, mesh_of(explicit, dp=2, tp=4), *spec)
    check_with_gradient(sx.matmul, normal(rows, inputs), on_mesh, exact_values(w))


@both_kinds
def test_transposed_split_weight_with_an_order(explicit):
    w = random_packed((384, 72), Integer(4, 128), order=True, divisor=True).T
    check_with_gradient(
        sx.matmul, normal(3, 72), split(w, mesh_of(explicit, a=2, b=2), "a", "b"), exact_values(w)
    )


@both_kinds
@pytest.mark.parametrize("spec", [(None, "tp"), ("tp", None), ("dp", None)])
def test_split_batch_stays_split(explicit, spec):
    mesh, w = mesh_of(explicit, dp=2, tp=2), random_packed((256, 64), sx.Affine())
    x = jax.device_put(normal(4, 3, 256, dtype=jnp.bfloat16), NamedSharding(mesh, P("dp")))
    with jax.set_mesh(mesh):
        y = check_with_gradient(sx.matmul, x, split(w, mesh, *spec), exact_values(w))
    if explicit or "dp" not in spec:
        assert y.sharding.spec[0] == "dp"


@both_kinds
def test_eager_call_follows_parts_that_were_placed_by_hand(explicit):
    w, x = random_packed((128, 64), sx.Affine()), normal(2, 128)
    y = sx.matmul(x, jax.device_put(w, NamedSharding(mesh_of(explicit, tp=4), P(None, "tp"))))
    assert y.sharding.spec == P(None, "tp")
    assert relative_error(y, x @ exact_values(w)) < tolerance(x.dtype)


@both_kinds
@pytest.mark.parametrize("spec", [(None, "tp"), ("tp", None)])
def test_split_dense_weight_at_one_row(explicit, spec):
    w, x = normal(64, 32, dtype=jnp.bfloat16), normal(1, 1, 64, dtype=jnp.bfloat16)
    mesh, dense = mesh_of(explicit, tp=4), w.astype(np.float64)
    with jax.set_mesh(mesh):
        y, z = jax.jit(lambda x, w, t: (sx.matmul(x, w), matmul_transposed(x, t)))(
            x, split(w, mesh, *spec), split(w.T, mesh, *spec)
        )
    assert max(relative_error(found, exact_product(x, dense)) for found in (y, z)) < tolerance(x.dtype)


@both_kinds
@pytest.mark.parametrize("spec", [("ep", None, "tp"), ("ep", "tp", None)])
@few_and_many
def test_split_packed_experts_are_never_gathered(explicit, spec, rows, sizes):
    w = random_packed((4, 192, 32), Integer(4, 64), order=True, divisor=True)
    on_mesh = split(w, mesh_of(explicit, ep=2, tp=2), *spec)
    check_with_gradient(
        lambda x, w: grouped_matmul(x, w, sizes), normal(rows, 192), on_mesh, exact_values(w), sizes
    )


@both_kinds
@pytest.mark.parametrize(
    "spec", [("ep", None, "tp"), ("ep", "tp", None), pytest.param((), marks=pytest.mark.extended)]
)
@few_and_many
def test_split_dense_experts_train_without_being_gathered(explicit, spec, rows, sizes):
    w, x, mesh = normal(4, 64, 32), normal(rows, 64), mesh_of(explicit, ep=2, tp=2)
    on_mesh = split(w, mesh, *spec)

    def gradients(product):
        return jax.jit(jax.grad(lambda x, w: jnp.sin(product(x, w, sizes) / 8).sum(), (0, 1)))

    compiled = gradients(grouped_matmul).lower(x, on_mesh).compile()
    found = compiled(x, on_mesh)
    for ours, theirs in zip(found, gradients(jax.lax.ragged_dot)(x, w), strict=True):
        assert relative_error(ours, np.asarray(theirs)) < tolerance(x.dtype)
    assert found[1].sharding.is_equivalent_to(on_mesh.sharding, 3)
    assert bool(moved(compiled)) == bool(spec)
    assert all(np.prod(shape) <= x.size for _, shape in moved(compiled))


@both_kinds
@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_tensor_parallel_weight_inside_a_map_over_the_batch(explicit, dtype):
    if explicit and jax.__version_info__ < (0, 11):
        pytest.skip("before jax 0.11, a map over some Explicit axes itself gathers along the others")
    mesh, w = mesh_of(explicit, dp=2, tp=2), random_packed((256, 64), sx.Affine())
    x = jax.device_put(normal(12, 256, dtype=dtype), NamedSharding(mesh, P("dp")))
    mapped = jax.shard_map(
        sx.matmul, mesh=mesh, in_specs=(P("dp"), P()), out_specs=P("dp"), axis_names={"dp"}
    )
    check_with_gradient(mapped, x, split(w, mesh, "tp", None), exact_values(w))


@pytest.mark.skipif(
    jax.__version_info__ < (0, 11), reason="a map over some Explicit axes gathers before 0.11"
)
def test_split_dense_experts_inside_a_map_over_the_batch():
    mesh, w = mesh_of(True, dp=2, ep=2), normal(4, 64, 32)
    x = jax.device_put(normal(20, 64), NamedSharding(mesh, P("dp")))
    mapped = jax.shard_map(
        lambda x, w: grouped_matmul(x, w, SIZES),
        mesh=mesh,
        in_specs=(P("dp"), P()),
        out_specs=P("dp"),
        axis_names={"dp"},
    )
    check_with_gradient(mapped, x, split(w, mesh, "ep"), np.concatenate([w, w]), np.tile(SIZES, 2))


def test_users_own_shard_map_slices_a_packed_weight():
    mesh, w, x = mesh_of(tp=4), random_packed((256, 64), sx.Affine()), normal(2, 256)
    row_parallel = jax.shard_map(
        lambda x, w: jax.lax.psum(sx.matmul(x, w), "tp"),
        mesh=mesh,
        in_specs=(P(None, "tp"), P("tp")),
        out_specs=P(),
    )
    check_with_gradient(row_parallel, x, split(w, mesh, "tp", None), exact_values(w))


@both_kinds
def test_scan_over_split_layers_gathers_none(explicit):
    w = random_packed((2, 128, 128), sx.Affine())
    mesh, dense = mesh_of(explicit, tp=2), exact_values(w)
    x = jax.device_put(normal(2, 128), NamedSharding(mesh, P()))

    def layers(x, w):
        return jax.lax.scan(lambda x, w: (sx.matmul(x, w), None), x, w)[0]

    check_with_gradient(layers, x, split(w, mesh, None, "tp", None), dense[0] @ dense[1])


def test_flat_weight_is_refused_until_it_is_unsharded():
    w, x = random_packed((64, 8), sx.Affine()), normal(2, 64)
    flat = sx.shard({"w": w}, sx.Flat("fsdp"), mesh=mesh_of(fsdp=3))
    with pytest.raises(LayoutError, match=r"sx\.unshard"):
        sx.matmul(x, flat["w"])
    assert relative_error(sx.matmul(x, sx.unshard(flat)["w"]), x @ exact_values(w)) < tolerance(x.dtype)


def test_cut_inside_a_word_is_refused():
    w = random_packed((96, 8), sx.Affine(3, 32))
    w = w.with_parts(w.parts(), NamedSharding(mesh_of(tp=2), P("tp")))
    with pytest.raises(LayoutError, match="multiple of 32"):
        jax.jit(sx.matmul)(normal(1, 96), w)
