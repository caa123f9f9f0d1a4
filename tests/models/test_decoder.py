import contextlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import shardax as sx
from shardax.errors import ConfigError, ShapeMismatchError
from tests.meshes import mesh_of
from tests.models.tiny import HYBRID, NAMES, assert_expected_logits, expected, loaded

AXES = sx.Axes(heads="tp", mlp="tp", vocab="tp", experts="ep")
slow = pytest.mark.slow
QUICK = ("llama", "llama_mlx", "mistral", "mixtral", HYBRID)


@pytest.mark.parametrize("name", [pytest.param(name, marks=() if name in QUICK else slow) for name in NAMES])
def test_logits_match_the_tool_that_wrote_the_checkpoint(name):
    assert_expected_logits(loaded(name), name)


@pytest.mark.parametrize("name", ["mixtral", "granitemoe", "qwen3_moe", HYBRID])
def test_the_balance_loss_matches_transformers(name):
    want = expected(name)
    np.testing.assert_allclose(loaded(name).with_balance_loss(want["tokens"])[1], want["balance"], rtol=1e-5)


@slow
def test_masked_tokens_do_not_count_towards_the_balance_loss():
    model, want = loaded("mixtral"), expected("mixtral")
    padded = np.pad(want["tokens"], ((0, 0), (0, 9)))
    np.testing.assert_allclose(
        model.with_balance_loss(padded, mask=padded > 0)[1], want["balance"], rtol=1e-5
    )


@pytest.mark.parametrize("name", ["phi3", pytest.param(HYBRID, marks=slow)])
def test_packed_sequences_see_nothing_of_each_other(name):
    model, tokens = loaded(name), expected(name)["tokens"]
    segment_ids = np.repeat([7, 3], tokens.shape[1])
    together = model(tokens.reshape(1, -1), segment_ids=segment_ids)
    np.testing.assert_allclose(np.reshape(together, (*tokens.shape, -1)), model(tokens), atol=2e-4)


def test_only_the_distances_between_positions_matter():
    model, tokens = loaded("llama"), expected("llama")["tokens"]
    steps = np.arange(tokens.shape[1])
    np.testing.assert_allclose(model(tokens, positions=steps + 9), model(tokens), atol=1e-4)
    assert np.abs(model(tokens, positions=2 * steps) - model(tokens)).max() > 0.1


@pytest.mark.parametrize(
    ("name", "explicit", "sizes"),
    [
        pytest.param("llama", False, {"tp": 8, "ep": 1}, marks=slow),
        ("llama", True, {"tp": 4, "ep": 1}),  # 2 key-value heads and a vocabulary of 101 on 4 devices
        pytest.param("llama_tied", False, {"tp": 5, "ep": 1}, marks=slow),
        pytest.param("llama_mlx", True, {"tp": 4, "ep": 1}, marks=slow),
        pytest.param(HYBRID, True, {"tp": 2, "ep": 3}, marks=slow),
        pytest.param("qwen3_5_moe_mlx", False, {"tp": 2, "ep": 2}, marks=[slow, pytest.mark.extended]),
    ],
)
def test_tensor_and_expert_parallel_models_compute_and_generate_the_same(name, explicit, sizes):
    mesh, want = mesh_of(explicit, **sizes), expected(name)
    model = sx.shard(loaded(name), AXES, mesh=mesh)
    with jax.set_mesh(mesh) if name == "llama" else contextlib.nullcontext():
        assert_expected_logits(model, name)
        np.testing.assert_array_equal(sx.generate(model, want["tokens"], 6), want["greedy"])


@pytest.mark.parametrize("explicit", [pytest.param(False, marks=slow), True])
def test_a_flat_model_runs_without_being_unsharded_first(explicit):
    model = sx.shard(
        loaded("llama"), sx.Flat("fsdp", within=sx.Axes(mlp="tp")), mesh=mesh_of(explicit, fsdp=3, tp=2)
    )
    assert_expected_logits(model, "llama")


@slow
def test_rows_split_over_an_explicit_axis_stay_split():
    mesh, want = mesh_of(explicit=True, data=2, tp=2, ep=2), expected("mixtral")
    model = sx.shard(loaded("mixtral"), AXES, mesh=mesh)
    logits = jax.jit(lambda model, tokens: model(tokens))(
        model, jax.device_put(want["tokens"], NamedSharding(mesh, P("data")))
    )
    assert logits.sharding.spec[0] == "data"
    np.testing.assert_allclose(np.asarray(logits)[:, -12:], want["logits"], atol=5e-4)


@pytest.mark.parametrize("explicit", [False, True])
def test_expert_parallel_weights_are_never_gathered(explicit):
    model = sx.shard(loaded("mixtral"), AXES, mesh=mesh_of(explicit, tp=1, ep=4))
    program = jax.jit(lambda model: model(np.ones((1, 3), np.int32))).lower(model).compile().as_text()
    assert "f32[1,32,32]" in program and "f32[4,32,32]" not in program


def test_a_model_runs_under_eval_shape():
    logits = nnx.eval_shape(lambda model: model(jnp.zeros((3, 5), jnp.int32)), loaded(HYBRID))
    assert (logits.shape, logits.dtype) == ((3, 5, 101), jnp.float32)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        (([1, 2],), ShapeMismatchError, r"\[batch, time\]"),
        (([[1, 2], [3]],), ShapeMismatchError, "differ in length"),
        (([[1.0]],), ConfigError, "integer"),
        (([[101]],), ConfigError, "101 is outside"),
        (([[-100]],), ConfigError, "-100 is outside"),
        (([[1, 2]], [0, 1, 2]), ShapeMismatchError, "positions"),
        (([[1, 2]], [[True, True]]), ConfigError, "positions must be integers"),
        (([[1, 2], [3, 4]], None, [[0, 0], [0]]), ShapeMismatchError, "segment_ids differ in length"),
    ],
)
def test_bad_tokens_are_refused(arguments, error, message):
    with pytest.raises(error, match=message):
        loaded("llama")(**dict(zip(("tokens", "positions", "segment_ids"), arguments, strict=False)))
