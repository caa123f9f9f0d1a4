import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import optax
import pytest
from flax import nnx
from jax.sharding import PartitionSpec as P

import shardax as sx
from shardax.kernels.fp8_product import fp8_dot_general
from tests.meshes import mesh_of
from tests.models.tiny import HYBRID, loaded

RNG = np.random.default_rng(0)
CONFIG = {"model_type": "llama", "vocab_size": 64, "hidden_size": 64, "intermediate_size": 128}
CONFIG |= {"num_hidden_layers": 2, "num_attention_heads": 4}


def rounded(array, dtype):
    scale = 2.0 ** np.ceil(np.log2(np.abs(array).max() / float(ml_dtypes.finfo(dtype).max)))
    return (array / scale).astype(dtype).astype(np.float32) * np.float32(scale)


def in_fp8(model):
    modules = nnx.iter_graph(model)
    return {path[-1] for path, node in modules if getattr(node, "dot_general", None) is fp8_dot_general}


def distance(found, wanted):
    found, wanted = (np.concatenate([np.ravel(x) for x in jax.tree.leaves(t)]) for t in (found, wanted))
    return np.linalg.norm(found - wanted) / np.linalg.norm(wanted)


@pytest.mark.parametrize("size", [1e-12, 1.0, 1e9])
@pytest.mark.parametrize("axes", [(((2,), (0,)), ((), ())), (((2,), (0,)), ((1,), (1,)))])
def test_all_three_products_are_those_of_numpys_rounded_operands(axes, size):
    x, w = (np.float32(size * RNG.normal(size=shape)) for shape in ((3, 4, 16), (16, 4, 5)))
    found, pull_back = jax.vjp(lambda x, w: fp8_dot_general(x, w, axes), x, w)
    gradient = np.float32(RNG.normal(size=found.shape) / size)
    operands = (rounded(array, ml_dtypes.float8_e4m3fn) for array in (x, w))
    wanted, stock_pull_back = jax.vjp(lambda x, w: jax.lax.dot_general(x, w, axes), *operands)
    assert distance(np.float64(found), np.float64(wanted)) < 1e-6
    assert distance(pull_back(gradient), stock_pull_back(rounded(gradient, ml_dtypes.float8_e5m2))) < 1e-6


def test_zeros_stay_zeros_and_neither_nan_nor_infinity_is_hidden():
    layer = sx.nn.with_fp8(nnx.Linear(4, 4, rngs=nnx.Rngs(0), dtype=jnp.float16))
    assert not layer(np.zeros((1, 4))).any()
    assert np.isfinite(layer(np.full((1, 4), 1000.0))).all()
    for bad in (np.nan, np.inf):
        assert not np.isfinite(layer(np.array([[1, 2, bad, 3]]))).any()


def test_heads_routers_and_gates_stay_precise_unless_they_are_named():
    model = loaded(HYBRID)
    chosen = in_fp8(sx.nn.with_fp8(nnx.List([model])))
    assert chosen >= {"q_proj", "in_proj_v", "down_proj"}
    assert not chosen & {"lm_head", "gate", "shared_expert_gate", "in_proj_a", "in_proj_b"}
    assert in_fp8(sx.nn.with_fp8(model, "*.mlp.gate")) == {"gate"}
    assert not in_fp8(model)


def test_what_cannot_be_multiplied_in_fp8_is_refused():
    own = nnx.Linear(4, 4, rngs=nnx.Rngs(0), dot_general=lambda *args, **options: 0)
    packed = sx.quantize(nnx.Linear(32, 4, rngs=nnx.Rngs(0)), sx.Affine(4, 32))
    for model, message in ((own, "of its own"), (packed, "dequantize"), ({"w": np.ones(2)}, "NNX module")):
        with pytest.raises(sx.errors.ConfigError, match=message):
            sx.nn.with_fp8(model)
    with pytest.raises(sx.errors.ConfigError, match="matches no dense linear layer"):
        sx.nn.with_fp8(nnx.List([packed]), "0")


@pytest.mark.slow
@pytest.mark.parametrize("explicit", [False, True])
def test_own_layers_get_one_devices_gradients_on_a_mesh(explicit):
    layer = nnx.MultiHeadAttention(2, 8, decode=False, rngs=nnx.Rngs(0))
    x = np.float32(RNG.normal(size=(4, 3, 8)) * np.arange(1, 5)[:, None, None])

    def loss_fn(layer, x):
        return jnp.sin(sx.nn.with_fp8(layer)(x)).mean()

    wanted = nnx.jit(nnx.grad(loss_fn))(layer, x)
    sharded = sx.shard(layer, sx.Flat("fsdp"), mesh=mesh_of(explicit, fsdp=2))
    assert distance(sx.unshard(jax.jit(sx.value_and_grad(loss_fn))(sharded, x)[1]), wanted) < 1e-3


def test_a_gradient_keeps_its_type_on_explicit_axes():
    mesh = mesh_of(True, data=2)
    layer = sx.nn.with_fp8(nnx.Linear(8, 8, rngs=nnx.Rngs(0)))
    x = np.float32(RNG.normal(size=(4, 8)))
    gradient = jax.jit(jax.grad(lambda layer, x: layer(x).sum()))
    wanted = gradient(layer, x)
    with jax.set_mesh(mesh):
        assert (
            distance(gradient(sx.shard(layer, P(), mesh=mesh), jax.device_put(x, P("data"))), wanted) < 1e-6
        )


def losses_of(model, steps):
    """Trains on a Markov chain, and returns the mean loss of each 20 steps."""
    optimizer = nnx.Optimizer(model, optax.adamw(optax.cosine_decay_schedule(3e-3, steps)), wrt=nnx.Param)

    def loss_fn(model, rows):
        return -model.log_probs(rows[:, :-1], rows[:, 1:]).mean()

    @jax.jit
    def step(model, optimizer, rows):
        loss, grads = sx.value_and_grad(loss_fn, gather_dtype=jnp.bfloat16)(model, rows)
        optimizer.update(model, grads)
        return model, optimizer, loss

    rng = np.random.default_rng(0)
    following = rng.integers(64, size=(64, 3))  # each token is followed by one of three
    losses = []
    for _ in range(steps):
        rows = rng.integers(64, size=(16, 17))
        for at in range(16):
            rows[:, at + 1] = following[rows[:, at], rng.integers(3, size=16)]
        model, optimizer, loss = step(model, optimizer, rows)
        losses.append(float(loss))
    return np.reshape(losses, (-1, 20)).mean(axis=1)


@pytest.mark.extended
def test_a_decoders_loss_follows_that_in_bfloat16():
    model = sx.models.create(CONFIG, mesh=mesh_of(False, fsdp=2), layouts=sx.Flat("fsdp"))
    wanted = losses_of(model, 200)
    found = losses_of(sx.nn.with_fp8(model), 200)
    assert wanted[-1] < 0.4 * wanted[0]
    assert (found != wanted).all()
    np.testing.assert_allclose(found, wanted, rtol=0.02)
