import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import shardax as sx
from shardax.errors import ConfigError
from tests.meshes import mesh_of
from tests.models.tiny import HYBRID, expected, loaded

MASK = np.array([[0] * 5 + [1] * 15, [1] * 7 + [0] * 2 + [1] * 8 + [0] * 3])
KEPT = MASK == 1


def padded(name, pad=10**6):
    """The fixture's first 15 tokens, with padding on the left in one row, inside and on the right in the other."""
    tokens = np.full(MASK.shape, pad)
    tokens[KEPT] = expected(name)["tokens"][:, :15].ravel()
    return tokens


def assert_as_unpadded(logits, name):
    want = loaded(name)(expected(name)["tokens"][:, :15])
    np.testing.assert_allclose(np.asarray(logits)[KEPT].reshape(want.shape), want, atol=2e-5)
    assert np.isfinite(np.asarray(logits)).all()


@pytest.mark.parametrize(
    "name", ["llama", *(pytest.param(name, marks=pytest.mark.slow) for name in ("mistral", "phi3", HYBRID))]
)
def test_padding_anywhere_and_of_any_id_changes_no_other_token(name):
    assert_as_unpadded(loaded(name)(padded(name), attention_mask=MASK), name)


@pytest.mark.slow
@pytest.mark.parametrize("explicit", [False, True])
def test_padding_changes_neither_loss_nor_gradients(explicit):
    model = sx.shard(loaded("llama"), sx.Flat("fsdp"), mesh=mesh_of(explicit, fsdp=2))

    @jax.jit
    @sx.value_and_grad
    def step(model, tokens, mask):
        return model.log_probs(tokens[:, :-1], tokens[:, 1:], attention_mask=mask[:, :-1]).sum()

    tokens = expected("llama")["tokens"][:, :8]
    want = step(model, tokens, np.ones_like(tokens))
    widths = [(3, 0), (0, 3)]
    wide, mask = (
        np.stack([np.pad(row, width, constant_values=fill) for row, width in zip(rows, widths, strict=True)])
        for rows, fill in ((tokens, 999), (np.ones_like(tokens), 0))
    )
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=2e-5), step(model, wide, mask), want)


@pytest.mark.slow
def test_padding_works_beside_segments_and_stays_out_of_the_balance_loss():
    model, segments = loaded(HYBRID), np.zeros(MASK.shape, int)
    short = np.broadcast_to(np.arange(15) >= 6, (2, 15)).astype(int)
    segments[KEPT] = short.ravel()
    want, balance = model.with_balance_loss(expected(HYBRID)["tokens"][:, :15], segment_ids=short)
    got, loss = model.with_balance_loss(padded(HYBRID), segment_ids=segments, attention_mask=MASK)
    np.testing.assert_allclose(np.asarray(got)[KEPT].reshape(want.shape), want, atol=2e-5)
    np.testing.assert_allclose(loss, balance, rtol=1e-5)


def test_a_second_positional_argument_is_not_guessed_at():
    with pytest.raises(TypeError, match="positional"):
        loaded("llama")(padded("llama", 0), MASK)


PACKED = {
    "positions": {"positions": np.array([0, 1, 2, 3, 0, 0, 1, 2, 0, 0])},
    "mask": {"attention_mask": np.array([1, 1, 1, 1, 2, 3, 3, 3, 0, 0])},
    "both": {"positions": np.array([0, 1, 2, 3, 0, 0, 1, 2, 0, 1]), "attention_mask": np.arange(10) < 8},
}


@pytest.mark.slow
@pytest.mark.parametrize("traced", [False, True])
@pytest.mark.parametrize("collator", PACKED)
def test_rows_that_a_collator_has_packed_keep_their_documents_apart(collator, traced):
    model, tokens = loaded("llama"), expected("llama")["tokens"][:, :10]
    call = lambda model, given: model(tokens, **given)  # noqa: E731
    logits = (jax.jit(call) if traced else call)(model, PACKED[collator])
    want = model(tokens, segment_ids=np.array([0, 0, 0, 0, 1, 2, 2, 2, 3, 3]))
    np.testing.assert_allclose(logits[:, :8], want[:, :8], atol=2e-5)
    np.testing.assert_allclose(logits[:, 5:8], model(tokens[:, 5:8]), atol=2e-5)


def test_segment_ids_overrule_positions_that_start_again():
    model, tokens = loaded("llama"), expected("llama")["tokens"][:, :10]
    together = model(tokens, segment_ids=np.zeros(10, int), **PACKED["positions"])
    assert np.abs(together - model(tokens, **PACKED["positions"]))[:, 4:].min(axis=-1).max() > 1e-4


@pytest.mark.parametrize("pad", [999, -1])
def test_an_id_outside_the_vocabulary_spoils_only_what_follows_it(pad):
    model, tokens = loaded("llama"), expected("llama")["tokens"].copy()
    want = np.asarray(model(tokens))
    tokens[0, 15:], tokens[1, 10] = pad, pad
    logits = np.asarray(nnx.jit(lambda model, tokens: model(tokens))(model, jnp.asarray(tokens)))
    np.testing.assert_allclose(logits[:, :10], want[:, :10], atol=2e-5)
    assert np.isfinite(logits[0]).all() and np.isnan(logits[1, 11:]).all()
    with pytest.raises(ConfigError, match=f"Token {pad} is outside.*attention_mask"):
        model(tokens)


@pytest.mark.slow
def test_ids_may_fill_a_narrow_dtype():
    sizes = {"vocab_size": 256, "hidden_size": 8, "intermediate_size": 8}
    model = sx.models.create(
        {"model_type": "llama", "num_hidden_layers": 1, "num_attention_heads": 1} | sizes
    )
    scores = jax.jit(lambda ids: model.log_probs(ids, ids, attention_mask=np.ones(3, int)))
    ids = np.array([[7, 255, 200]])
    np.testing.assert_allclose(scores(ids.astype(np.uint8)), scores(ids), rtol=1e-6)


@pytest.mark.parametrize(("mask", "advice"), [(-MASK, "holds -1"), (MASK * -1e9, "not values to add")])
def test_what_is_no_mask_is_refused(mask, advice):
    with pytest.raises(ConfigError, match=advice):
        loaded("llama")(padded("llama", 0), attention_mask=mask)
