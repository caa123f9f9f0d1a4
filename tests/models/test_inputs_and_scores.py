"""A decoder's `inputs_embeds`, the temperature and the experts' load of `log_probs`, and a config's dropout."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import shardax as sx
from shardax.errors import ConfigError, ShapeMismatchError, TrainingError
from tests.meshes import mesh_of
from tests.models.tiny import FOLDER, config_of, expected, loaded

TOKENS = expected("llama")["tokens"]


@pytest.mark.parametrize(
    "name", ["llama", pytest.param("gemma4", marks=[pytest.mark.slow, pytest.mark.extended])]
)
def test_embeddings_take_the_place_of_tokens_and_padding_may_hold_anything(name):
    model = loaded(name)
    mask = np.arange(TOKENS.shape[1]) >= np.array([[3], [0]])
    embedded = jnp.where(mask[..., None], model.embed(TOKENS), jnp.nan)
    tokens = TOKENS if model.architecture.stem else None
    found = model(tokens, attention_mask=mask, inputs_embeds=embedded)
    np.testing.assert_allclose(found, model(TOKENS, attention_mask=mask), atol=1e-4)


def test_wrong_embeddings_and_temperatures_are_refused():
    with pytest.raises(ShapeMismatchError, match=r"here \(2, 20, 32\), but is \(2, 19, 32\)"):
        loaded("llama")(TOKENS, inputs_embeds=np.zeros((2, 19, 32), np.float32))
    with pytest.raises(ConfigError, match="must be floats"):
        loaded("llama")(inputs_embeds=np.zeros((2, 19, 32), int))
    with pytest.raises(ShapeMismatchError, match="1 rows, but there are 2 prompts"):
        sx.generate(loaded("llama"), TOKENS, 1, inputs_embeds=np.zeros((1, 20, 32), np.float32))
    with pytest.raises(ConfigError, match="temperature must be a positive"):
        loaded("llama").log_probs(TOKENS, TOKENS, temperature=0)


def test_generation_continues_the_embeddings():
    model, want = loaded("llama"), expected("llama")
    new = sx.generate(model, TOKENS * 0, 6, inputs_embeds=model.embed(TOKENS))
    np.testing.assert_array_equal(new, want["greedy"])


@pytest.mark.slow
def test_log_probs_at_the_samplers_temperature_are_those_that_it_drew_with():
    model = loaded("llama")
    out = sx.models.sample(model, TOKENS[:, :-2], 3, temperature=0.6, key=jax.random.key(0), stop_tokens=())
    rows = np.concatenate([TOKENS[:, :-2], out.tokens], axis=1)
    scores = model.log_probs(rows[:, :-1], rows[:, 1:], temperature=0.6)
    np.testing.assert_allclose(scores[:, -3:], out.sampling_log_probs, atol=1e-3)


@pytest.mark.slow
def test_the_load_counts_the_choices_of_each_router():
    model = nnx.clone(loaded("glm4_moe"))
    model.layers[1].mlp.e_score_correction_bias[...] = jnp.array([0, 9, 0, 0, 5, 0], jnp.bfloat16)
    mask = np.arange(20) < 7
    _, load = model.log_probs(TOKENS, TOKENS, with_expert_load=True, mask=mask)
    np.testing.assert_array_equal(load, np.array([[0, 14, 0, 0, 14, 0]], np.int32), strict=True)


@pytest.mark.slow
@pytest.mark.extended
def test_a_tower_trains_through_a_sharded_model_as_on_one_device():
    rng = np.random.default_rng(0)
    batch = {
        "pixels": rng.normal(size=(4, 6, 8)).astype(np.float32),
        "targets": rng.integers(0, 101, (4, 6), np.int32),
    }

    def loss_fn(both, batch):
        embedded = both["tower"](batch["pixels"])
        scores, load = both["model"].log_probs(
            None, batch["targets"], inputs_embeds=embedded, temperature=0.7, with_expert_load=True
        )
        return -scores.mean(), sx.Sum(load)

    both = nnx.Dict(tower=nnx.Linear(8, 32, rngs=nnx.Rngs(0)), model=loaded("glm4_moe"))
    results = []
    for own, count in ((both, 1), (sx.shard(both, sx.Flat("fsdp"), mesh=mesh_of(fsdp=2)), 2)):
        (loss, load), grads = nnx.jit(sx.value_and_grad(loss_fn, has_aux=True, microbatches=count))(
            own, batch
        )
        results.append([loss, load, grads["tower"]["kernel"][...]])
    assert results[0][1].sum() == 4 * 6 * 2 and np.abs(results[0][2]).max() > 1e-2
    for alone, sharded in zip(*results, strict=True):
        np.testing.assert_allclose(sharded, alone, atol=1e-4)


def test_a_configs_dropout_is_refused_in_training_alone():
    model = sx.models.abstract(
        sx.open(FOLDER / "llama", config=config_of("llama") | {"attention_dropout": 0.1})
    )

    def gradient(differentiate):
        return nnx.eval_shape(
            differentiate(lambda model, tokens: model(tokens).mean()), model, jnp.asarray(TOKENS)
        )

    assert nnx.eval_shape(lambda model: model(TOKENS), model).shape == (2, 20, 101)
    for differentiate in (sx.value_and_grad, nnx.value_and_grad):
        with pytest.raises(TrainingError, match=r"attention_dropout.*deterministic = True"):
            gradient(differentiate)
    model.deterministic = True
    assert gradient(sx.value_and_grad)[0].shape == ()
