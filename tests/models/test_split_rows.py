"""Rows that are split along their length give the loss and the gradients of one device."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax.sharding import PartitionSpec as P

import shardax as sx
from shardax.errors import TrainingError
from tests.meshes import mesh_of
from tests.models.tiny import HYBRID, loaded
from tests.training.odd_models import assert_close, values

SPEC = P("fsdp", "seq")
slow, extended = pytest.mark.slow, pytest.mark.extended


def by_definition(query, key, value, segments, window, sinks):
    key, value = (jnp.repeat(array, query.shape[2] // key.shape[2], axis=2) for array in (key, value))
    scores = jnp.einsum("bqhd,bkhd->bhqk", query, key) / query.shape[-1] ** 0.5
    distance = np.subtract.outer(*[np.arange(query.shape[1])] * 2)
    seen = (
        (distance >= 0)
        & (distance < (window or np.inf))
        & (segments[:, :, None] == segments[:, None])[:, None]
    )
    sink = jnp.broadcast_to(sinks[:, None, None], (*scores.shape[:-1], 1))
    shares = jax.nn.softmax(jnp.concatenate([jnp.where(seen, scores, -jnp.inf), sink], axis=-1))[..., :-1]
    return jnp.einsum("bhqk,bkhd->bqhd", shares, value)


@pytest.mark.parametrize(
    ("devices", "heads", "kv_heads", "time", "window"),
    [
        (4, 6, 3, 19, None),  # two groups of two, with copies of the keys' heads and a padded length
        pytest.param(4, 8, 4, 16, None, marks=slow),
        pytest.param(3, 2, 1, 21, None, marks=slow),
        pytest.param(8, 4, 2, 32, 3, marks=slow),
        pytest.param(4, 1, 1, 3, None, marks=extended),
    ],
)
def test_attention_for_a_model_of_ones_own(devices, heads, kv_heads, time, window):
    segments = np.random.default_rng(0).random((2, time)).cumsum(axis=1).astype(int) // 4
    params = {"gain": values(8), "sinks": values(heads, scale=1)}
    operands = [
        values(2, time, count, 8, seed=seed, scale=1)
        for seed, count in enumerate((heads, kv_heads, kv_heads))
    ]

    def loss(attention, params, query, key, value, segments):
        mixed = attention(
            query * params["gain"],
            key + params["gain"],
            value * params["gain"],
            segments,
            window=window,
            sinks=params["sinks"],
        )
        return jnp.sin(mixed).sum(), mixed

    flat = sx.shard(params, sx.Flat(("fsdp", "seq")), mesh=mesh_of(fsdp=1, seq=devices))
    step = jax.jit(sx.value_and_grad(functools.partial(loss, sx.attention), has_aux=True, batch_spec=SPEC))
    expected = jax.jit(jax.value_and_grad(functools.partial(loss, by_definition), has_aux=True))
    assert_close(step(flat, *operands, segments), expected(params, *operands, segments), tolerance=1e-5)


def test_attention_on_each_device_must_be_told_of_the_split():
    flat, x = sx.shard(values(8), sx.Flat("seq"), mesh=mesh_of(seq=2)), values(1, 6, 2, 8)

    def mixed(**options):
        function = lambda gain, x: sx.attention(x * gain, x, x, **options)  # noqa: E731
        return jax.jit(sx.evaluate(function, batch_spec=P(None, "seq"), whole_batch=False))(flat, x)

    assert_close(mixed(sequence_axes="seq"), sx.attention(x * values(8), x, x))
    with pytest.raises(TrainingError, match=r"sequence_axes=\('seq',\)"):
        mixed()


def test_attention_takes_lists_and_a_traced_scale():
    x = values(1, 4, 2, 8, scale=1)
    found = jax.jit(lambda scale: sx.attention(x, x, x, [[0, 0, 1, 1]], scale=scale, sinks=[0.0, 1.0]))(
        8**-0.5
    )
    assert_close(found, by_definition(x, x, x, np.array([[0, 0, 1, 1]]), None, np.array([0.0, 1.0])))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"query": values(1, 2, 1, 8)}, "2 queries and 4 keys"),
        ({"query": np.ones((1, 4, 1, 8), int)}, "must be floats"),
        ({"window": (3, 0)}, "window must be"),
        ({"window": 2.5}, "window must be"),
        ({"scale": np.ones(2)}, "scale must be"),
        ({"sequence_axes": "seq"}, "leave it out"),
    ],
)
def test_attention_on_split_rows_refuses_what_it_cannot_mean(options, message):
    flat = sx.shard(values(8), sx.Flat("seq"), mesh=mesh_of(seq=2))

    def mixed(gain, x):
        return sx.attention(**{"query": x * gain, "key": x, "value": x} | options)

    with pytest.raises(sx.errors.ShardaxError, match=message):
        jax.eval_shape(sx.evaluate(mixed, batch_spec=P(None, "seq")), flat, values(1, 4, 1, 8))


def loss_fn(model, batch):
    scores, balance = model.log_probs(**batch, with_balance_loss=True)
    return -scores.mean() + balance


def batch_of(time, packed, padded):
    numbers = np.random.default_rng(time)
    batch = dict(zip(("tokens", "targets"), numbers.integers(0, 64, (2, 2, time)), strict=True))
    if packed:
        batch["segment_ids"] = (numbers.random((2, time)) < 0.15).cumsum(axis=1)
    if padded:
        batch["attention_mask"] = numbers.random((2, time)) < 0.8
    return batch


def flat_over(sizes):
    tokens = tuple(axis for axis in sizes if axis != "tp")
    within = sx.Axes(heads="tp", mlp="tp") if "tp" in sizes else None
    experts = {"*.experts.*": sx.Flat(("fsdp", "seq"), within=sx.Axes(experts="ep"))} if "ep" in sizes else {}
    return experts | {"*": sx.Flat(tokens, within=within)}


@pytest.mark.parametrize(
    ("name", "sizes", "time", "packed", "padded"),
    [
        pytest.param("llama", {"fsdp": 2, "seq": 3}, 17, True, True, marks=slow),
        pytest.param(HYBRID, {"fsdp": 1, "seq": 4}, 18, True, False, marks=slow),
        pytest.param("llama", {"fsdp": 1, "seq": 2, "tp": 2}, 16, False, False, marks=slow),
        pytest.param(HYBRID, {"fsdp": 1, "seq": 8}, 13, False, True, marks=extended),
        pytest.param(HYBRID, {"fsdp": 1, "seq": 2, "tp": 2, "ep": 2}, 16, True, True, marks=extended),
        pytest.param(
            "mixtral", {"fsdp": 1, "seq": 2, "ep": 2, "explicit": True}, 16, True, False, marks=extended
        ),
        *(
            pytest.param(name, {"fsdp": 1, "seq": 4}, 22, True, False, marks=extended)
            for name in ("mistral", "phi3", "gpt_oss", "deepseek_v3", "gemma4", "olmo3")
        ),
    ],
    ids=str,
)
def test_the_decoder(name, sizes, time, packed, padded):
    dense, batch = loaded(name), batch_of(time, packed, padded)
    mesh = mesh_of(**sizes)
    model = sx.shard(dense, flat_over(dict(mesh.shape)), mesh=mesh)
    compiled = jax.jit(sx.value_and_grad(loss_fn, batch_spec=SPEC)).lower(model, batch).compile()
    assert_close(compiled(model, batch), jax.jit(nnx.value_and_grad(loss_fn))(dense, batch), tolerance=2e-5)
    assert "all-to-all" in compiled.as_text() or "collective-permute" in compiled.as_text()
