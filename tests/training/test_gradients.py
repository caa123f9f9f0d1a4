import functools

import flax.linen as linen
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from flax.training.train_state import TrainState
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import shardax as sx
from shardax.errors import TrainingError
from tests.meshes import mesh_of
from tests.training.odd_models import (
    Odd,
    assert_close,
    batch_of,
    masked_loss,
    odd_forward,
    odd_parameters,
    plain_loss,
    ragged,
    values,
)

FLAT = sx.Flat("fsdp")


@pytest.fixture(scope="module")
def expected():
    return jax.jit(jax.value_and_grad(plain_loss))(odd_parameters(), batch_of())


@pytest.mark.parametrize(
    ("layout", "sizes", "options"),
    [
        (FLAT, {"fsdp": 1}, {}),
        (FLAT, {"fsdp": 8}, {}),
        (ragged(5), {"fsdp": 5, "explicit": True}, {}),
        (FLAT, {"replica": 2, "fsdp": 3}, {}),
        (sx.Flat(("b", "a")), {"a": 2, "b": 2, "explicit": True}, {}),
        (FLAT, {"replica": 2, "fsdp": 3}, {"batch_spec": P("replica")}),
        ({"square": FLAT, "*": P()}, {"fsdp": 3}, {}),
        ({"square": P("fsdp"), "*": FLAT}, {"fsdp": 4, "explicit": True}, {}),
        ({"square": P("fsdp"), "*": P()}, {"fsdp": 4}, {}),
        (P(), {"data": 4}, {"batch_spec": P("data")}),
        (ragged(3), {"fsdp": 3}, {"microbatches": 4}),
        (FLAT, {"fsdp": 3, "explicit": True}, {"microbatches": 2}),
    ],
    ids=str,
)
@pytest.mark.parametrize("whole_batch", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_a_masked_mean_equals_one_device_on_the_whole_batch(expected, layout, sizes, options, whole_batch):
    params = sx.shard(odd_parameters(), layout, mesh=mesh_of(**sizes))
    loss, grads = jax.jit(sx.value_and_grad(masked_loss, whole_batch=whole_batch, **options))(
        params, batch_of()
    )
    assert_close((loss, grads), expected)
    for grad, param in zip(jax.tree.leaves(grads), jax.tree.leaves(params), strict=True):
        assert grad.sharding.is_equivalent_to(param.sharding, param.ndim)


def test_a_batch_without_any_row_gives_zeros():
    batch = batch_of() | {"mask": np.zeros(120, bool)}
    result = sx.value_and_grad(masked_loss)(sx.shard(odd_parameters(), FLAT, mesh=mesh_of(fsdp=3)), batch)
    assert not any(np.any(leaf) for leaf in jax.tree.leaves(result))


def test_an_empty_parameter_gets_an_empty_gradient():
    params = sx.shard({"empty": jnp.zeros((4, 0)), "w": jnp.ones(4)}, FLAT, mesh=mesh_of(fsdp=3))
    loss = lambda p, x: (x @ p["empty"]).sum() + (x @ p["w"]).mean()  # noqa: E731
    _, grads = sx.value_and_grad(loss)(params, np.ones((3, 4), np.float32))
    assert_close(grads, {"empty": np.zeros((4, 0)), "w": np.ones(4)})


@pytest.mark.parametrize("explicit", [False, True])
def test_a_donating_nnx_step_compiles_once(explicit):
    mesh = mesh_of(explicit, fsdp=3)
    model = sx.shard(Odd(), FLAT, mesh=mesh)
    optimizer = sx.shard(nnx.Optimizer(model, optax.adamw(1e-2), wrt=nnx.Param), FLAT, mesh=mesh)
    traces = []

    @jax.jit(donate_argnums=(0, 1))
    def step(model, optimizer, batch):
        traces.append(None)
        loss, grads = sx.value_and_grad(masked_loss)(model, batch)
        optimizer.update(model, grads)
        return model, optimizer, loss

    donated, losses = model.square.get_raw_value().buffer, []
    with jax.set_mesh(mesh):
        for _ in range(3):
            model, optimizer, loss = step(model, optimizer, batch_of())
            losses.append(float(loss))
    assert len(traces) == 1 and step._cache_size() == 1
    assert donated.is_deleted()
    assert losses[2] < losses[1] < losses[0]


def test_linen_train_state_with_dropout_keys_and_batch_statistics():
    class Net(linen.Module):
        axis: str | None

        @linen.compact
        def __call__(self, x):
            x = linen.BatchNorm(use_running_average=False, axis_name=self.axis)(linen.Dense(7)(x))
            return linen.Dense(1)(jnp.tanh(x))

    x = values(12, 5)
    variables = jax.jit(Net(None).init)(jax.random.key(0), x)

    def step(params, axis, transform):
        def loss(params, x):
            given = {**variables, "params": params}
            outputs, updated = Net(axis).apply(given, x, mutable=["batch_stats"])
            return ((outputs - 1) ** 2).mean(), updated

        state = TrainState.create(apply_fn=None, params=params, tx=sx.optimizer(optax.sgd(0.1, momentum=0.9)))
        (value, updated), grads = transform(loss, has_aux=True)(state.params, x)
        return value, updated, state.apply_gradients(grads=grads).params

    step = jax.jit(step, static_argnums=(1, 2))
    sharded = sx.shard(variables["params"], ragged(3), mesh=mesh_of(fsdp=3))
    on_each_device = functools.partial(sx.value_and_grad, whole_batch=False)
    expected = step(variables["params"], None, jax.value_and_grad)
    assert_close(step(sharded, None, sx.value_and_grad), expected)
    assert_close(step(sharded, "fsdp", on_each_device), expected)
    with pytest.raises(TrainingError, match=r"batch_stats.*axis_name"):
        step(sharded, None, on_each_device)
    with pytest.raises(TrainingError, match=r"axis_name.*whole_batch=False"):
        step(sharded, "fsdp", sx.value_and_grad)


class Mlp(nnx.Module):
    def __init__(self):
        self.up = nnx.Param(values(7, 12), axes=("embed", "mlp"))
        self.bias = nnx.Param(values(12), axes=("mlp",))
        self.down = nnx.Param(values(12, 7), axes=("mlp", "embed"))
        self.gain = nnx.Param(values(7), axes=("embed",))

    def __call__(self, x, out_sharding=None):
        return (
            jnp.matmul(jnp.tanh(x @ self.up[...] + self.bias[...]), self.down[...], out_sharding=out_sharding)
            * self.gain[...]
        )


@pytest.mark.parametrize("explicit", [False, True])
def test_tensor_parallel_pieces_are_gathered_only_along_the_flat_axis(explicit):
    x = values(6, 7)
    model = sx.shard(Mlp(), sx.Flat("fsdp", within=sx.Axes(mlp="tp")), mesh=mesh_of(explicit, fsdp=2, tp=2))
    seen = []

    def loss(model, x):
        seen.append((x.shape, model.up.shape))
        return (model(x, P() if explicit else None) ** 2).mean()

    step = jax.jit(sx.value_and_grad(loss))
    assert_close(step(model, x), nnx.value_and_grad(lambda model: (model(x) ** 2).mean())(Mlp()))
    assert seen == [((6, 7), (7, 12))]
    text = step.lower(model, x).compile().as_text()
    assert "f32[7,6]" in text and "f32[7,12]" not in text


def test_tied_parameters_get_one_summed_gradient_and_frozen_ones_none():
    class Constant(nnx.Variable):
        pass

    class Tied(nnx.Module):
        def __init__(self):
            self.first = nnx.Param(values(5, 5))
            self.second = self.first
            self.frozen = Constant(values(5, 5, seed=1))
            self.skipped = nnx.Param(values(5))

    def loss(model, x):
        return (
            jnp.tanh(x @ model.first[...] @ model.frozen[...]) @ model.second[...] + model.skipped[...]
        ).mean()

    wrt = nnx.All(nnx.Param, nnx.Not(nnx.PathContains("skipped")))
    model, x = sx.shard(Tied(), FLAT, mesh=mesh_of(fsdp=3)), values(6, 5)
    result = sx.value_and_grad(loss, wrt=wrt)(model, x)
    assert list(result[1]) == ["first"]
    assert_close(result, nnx.value_and_grad(loss, argnums=nnx.DiffState(0, wrt))(Tied(), x))
    moments = nnx.Optimizer(model, optax.adam(1e-3), wrt=wrt).opt_state[0].mu
    assert list(moments) == ["first"] and moments["first"][...].buffer.shape == (27,)


@pytest.mark.parametrize("layout", [FLAT, sx.Flat("fsdp", within=sx.Axes(out="tp"))], ids=str)
def test_packed_weights_stay_frozen_under_a_flat_layout(layout):
    class Adapted(nnx.Module):
        def __init__(self):
            self.gain = nnx.Param(values(64))
            self.base = nnx.Linear(64, 8, kernel_metadata={"axes": ("in", "out")}, rngs=nnx.Rngs(0))

    def loss(model, x):
        return (model.base(x * model.gain[...]) ** 2).mean()

    model, x = sx.quantize(Adapted(), sx.Affine(4, 32)), values(12, 64)
    result = jax.jit(sx.value_and_grad(loss))(sx.shard(model, layout, mesh=mesh_of(fsdp=3, tp=2)), x)
    assert_close(result, jax.jit(nnx.value_and_grad(loss))(model, x))


def test_a_bfloat16_gather_gives_float32_gradients_of_the_rounded_weights():
    def loss(params, batch):
        assert all(param.dtype == jnp.bfloat16 for param in params.values())
        return masked_loss(jax.tree.map(jnp.float32, params), batch)

    params = sx.shard(odd_parameters(), {"bias": P(), "*": FLAT}, mesh=mesh_of(fsdp=3))
    value, grads = jax.jit(sx.value_and_grad(loss, gather_dtype=jnp.bfloat16))(params, batch_of())
    rounded = jax.tree.map(lambda param: param.astype(jnp.bfloat16).astype(jnp.float32), odd_parameters())
    wanted = jax.jit(jax.value_and_grad(plain_loss))(rounded, batch_of())
    assert all(grad.dtype == jnp.float32 for grad in grads.values())
    assert_close(value, wanted[0])
    assert_close(grads, wanted[1], tolerance=2**-8)  # each device's share is rounded to bfloat16 once


@pytest.mark.parametrize("microbatches", [1, 2])
def test_auxiliary_outputs_are_averaged_concatenated_or_kept(microbatches):
    def loss(params, batch, scale):
        outputs = odd_forward(params, batch["x"]) * scale
        hits = sx.Mean(((outputs > 0) & batch["mask"]).sum(), batch["mask"].sum())
        return outputs.mean(), {
            "hits": hits,
            "square": (outputs**2).mean(),
            "rows": outputs,
            "bias": params["bias"],
        }

    params, batch = sx.shard(odd_parameters(), FLAT, mesh=mesh_of(fsdp=5)), batch_of()
    step = sx.value_and_grad(loss, has_aux=True, microbatches=microbatches)
    (_, aux), _ = jax.jit(step)(params, batch, scale=jnp.float32(2))
    wanted = jax.jit(loss)(odd_parameters(), batch, 2.0)[1]
    assert_close(aux, wanted | {"hits": wanted["hits"].value})


def test_the_loss_may_reduce_over_the_batch():
    def loss(params, x, mean):
        outputs = odd_forward(params, x)
        return ((outputs - mean(outputs.mean())) ** 3).mean()

    x, mesh = batch_of()["x"], mesh_of(fsdp=3)
    reduced = lambda params, x: loss(params, x, lambda value: jax.lax.pmean(value, "fsdp"))  # noqa: E731
    result = jax.jit(sx.value_and_grad(reduced, whole_batch=False))(
        sx.shard(odd_parameters(), FLAT, mesh=mesh), x
    )
    assert_close(
        result, jax.jit(jax.value_and_grad(lambda p: loss(p, x, lambda value: value)))(odd_parameters())
    )


def test_batch_spec_splits_each_argument_its_own_way():
    def loss(params, columns, table):
        return (odd_forward(params, columns.T * table) ** 2).mean()

    mesh = mesh_of(True, fsdp=3)
    columns, table = values(64, 12), values(64)
    step = sx.value_and_grad(loss, batch_spec=(P(None, "fsdp"), P()), microbatches=2)
    result = jax.jit(step)(
        sx.shard(odd_parameters(), FLAT, mesh=mesh), jax.device_put(columns, NamedSharding(mesh, P())), table
    )
    assert_close(result, jax.jit(jax.value_and_grad(loss))(odd_parameters(), columns, table))


def test_a_table_beside_the_batch_is_not_split_unasked():
    def loss(params, labels, weights):
        return (params[labels] ** 2 * weights[labels]).mean()

    labels, weights = np.arange(12) % 6, values(6, seed=1)
    params = sx.shard(values(6), FLAT, mesh=mesh_of(fsdp=3))
    expected = jax.value_and_grad(loss)(values(6), labels, weights)
    assert_close(sx.value_and_grad(loss)(params, labels, weights), expected)
    for options in ({"whole_batch": False}, {"microbatches": 2}):
        with pytest.raises(TrainingError, match=r"args.0 has 12 rows and args.1 has 6.*batch_spec"):
            sx.value_and_grad(loss, **options)(params, labels, weights)
        result = sx.value_and_grad(loss, batch_spec=(P("fsdp"), P()), **options)(params, labels, weights)
        assert_close(result, expected)


def test_a_batch_that_the_loss_closes_over_is_run_whole(expected):
    step = jax.jit(lambda params, batch: sx.value_and_grad(lambda params: masked_loss(params, batch))(params))
    assert_close(step(sx.shard(odd_parameters(), FLAT, mesh=mesh_of(fsdp=3)), batch_of()), expected)


def test_an_output_that_a_while_loop_makes_uneven_is_refused():
    def loss(params, x):
        return (params * x).sum(), jax.lax.while_loop(
            lambda i: i < jax.lax.axis_index("fsdp"), lambda i: i + 1, 0
        )

    with pytest.raises(TrainingError, match="differs between devices"):
        sx.value_and_grad(loss, has_aux=True, whole_batch=False)(
            sx.shard(values(2), FLAT, mesh=mesh_of(fsdp=3)), values(3, 2)
        )


def test_a_recurrent_loss_that_starts_from_zeros_needs_no_change():
    def loss(params, x):
        cell = lambda state, column: (jnp.tanh(state + column[:, None] * params["bias"]), None)  # noqa: E731
        return jax.lax.scan(cell, jnp.zeros((len(x), 6)), x.T)[0].mean()

    params, x = {"bias": values(6)}, values(8, 5)
    result = sx.value_and_grad(loss)(sx.shard(params, FLAT, mesh=mesh_of(fsdp=4)), x)
    assert_close(result, jax.value_and_grad(loss)(params, x))


@pytest.mark.parametrize(
    ("loss", "options", "rows", "message"),
    [
        (
            masked_loss,
            {"whole_batch": False},
            100,
            r"args.0.mask has shape \(100,\).*multiple of 3.*Pad it to 102",
        ),
        (masked_loss, {"microbatches": 7}, 120, "multiple of 7.*7 microbatches"),
        (masked_loss, {"microbatches": 7, "whole_batch": False}, 120, "multiple of 21.*7 microbatches"),
        (masked_loss, {"microbatches": 0}, 120, "positive integer"),
        (masked_loss, {"gather_dtype": jnp.int8}, 120, "float dtype"),
        (masked_loss, {"gather_dtype": "bf16"}, 120, "float dtype"),
        (masked_loss, {"batch_spec": P("data")}, 120, "mesh axis 'data'"),
        (masked_loss, {"batch_spec": "fsdp"}, 120, "must be a PartitionSpec"),
        (masked_loss, {"batch_spec": P("fsdp", "fsdp")}, 120, "a mesh axis twice"),
        (masked_loss, {"batch_spec": (P(), P())}, 120, "2 specs"),
        (masked_loss, {"batch_spec": P(None, "fsdp")}, 120, "more axes than args.0.mask"),
        (masked_loss, {"has_aux": True}, 120, r"returns \(loss, aux\)"),
        (masked_loss, {"wrt": nnx.BatchStat}, 120, "no floating-point parameter"),
        (lambda model, batch: model(batch["x"]), {}, 120, r"float scalar.*float32\[120\]"),
        (lambda model, batch: (masked_loss(model, batch), 1.0), {}, 120, "has_aux=True"),
        (
            lambda model, b: (masked_loss(model, b), b["mask"].sum()),
            {"has_aux": True, "whole_batch": False},
            120,
            "aux, int32.*psum",
        ),
    ],
)
def test_what_cannot_be_right_is_refused(loss, options, rows, message):
    model = sx.shard(Odd(), FLAT, mesh=mesh_of(fsdp=3))
    with pytest.raises(TrainingError, match=message):
        sx.value_and_grad(loss, **options)(model, batch_of(rows))


def test_parameters_on_two_meshes_are_refused():
    params = [sx.shard(values(5), FLAT, mesh=mesh_of(fsdp=world)) for world in (2, 3)]
    with pytest.raises(TrainingError, match="different meshes"):
        sx.value_and_grad(lambda params: params[0] @ params[1])(params)
