import jax
import numpy as np
import pytest
from flax import nnx

import shardax as sx
from shardax.errors import ConfigError, ShardaxWarning
from shardax.layouts.targets import current_layout
from shardax.layouts.trees import flatten
from tests.meshes import mesh_of
from tests.models.tiny import FOLDER, config_of, expected, loaded, peer_logits

slow = pytest.mark.slow
LAYOUTS = [
    pytest.param(sx.Flat("fsdp"), False, id="flat"),
    pytest.param(sx.Ragged("fsdp", (3, 1)), False, id="ragged", marks=slow),
    pytest.param(sx.Axes(vocab="tp", heads="tp"), True, id="explicit", marks=slow),
    pytest.param(sx.Flat("fsdp", within=sx.Axes(vocab="tp")), False, id="both", marks=slow),
    pytest.param(sx.InMemory("host", sx.Flat("fsdp")), False, id="host", marks=slow),
]


def shardings(tree):
    return [current_layout(leaf.value) for leaf in flatten(tree)[0]]


@pytest.mark.parametrize(("layout", "explicit"), LAYOUTS)
def test_new_tokens_start_as_the_mean_in_the_layout_of_the_old(layout, explicit):
    plain, mesh = sx.models.resize_vocab(loaded("llama"), 100), mesh_of(explicit, fsdp=2, tp=2)
    model, vocab = sx.shard(plain, layout, mesh=mesh), plain.architecture.vocab
    resized = sx.models.resize_vocab(model, vocab + 6)
    assert shardings(resized) == shardings(model) and model.architecture.vocab == vocab
    whole = sx.unshard(resized)
    for new, old in (
        (np.asarray(whole.embed_tokens.embedding.get_value()), np.asarray(plain.embed_tokens.embedding[...])),
        (np.asarray(whole.lm_head.kernel.get_value()).T, np.asarray(plain.lm_head.kernel[...]).T),
    ):
        np.testing.assert_array_equal(new[:vocab], old)
        np.testing.assert_allclose(new[vocab:], np.tile(old.mean(0), (6, 1)), atol=1e-7)
    jax.tree.map(np.testing.assert_array_equal, sx.models.resize_vocab(resized, vocab), model)


def test_a_resized_model_is_restored_into_a_resized_abstract_one(tmp_path):
    resized = sx.models.resize_vocab(loaded("llama_tied"), 301)
    sx.save(tmp_path / "saved", resized)
    like = sx.models.resize_vocab(sx.models.abstract(sx.open(FOLDER / "llama_tied"), dtype=np.float32), 301)
    jax.tree.map(np.testing.assert_array_equal, sx.restore(tmp_path / "saved", like), resized)


def test_a_vocabulary_that_no_longer_divides_is_replicated_with_a_warning():
    model = sx.shard(
        sx.models.resize_vocab(loaded("llama_tied"), 100), sx.Axes(vocab="tp"), mesh=mesh_of(tp=2)
    )
    with pytest.warns(ShardaxWarning, match="301 tokens.*multiple of 2"):
        assert sx.models.resize_vocab(model, 301).embed_tokens.embedding[...].is_fully_replicated


@pytest.mark.parametrize(
    "name",
    ["llama", *(pytest.param(name, marks=slow) for name in ("llama_tied", "llama_mlx", "qwen3_5_moe_vl"))],
)
def test_both_changes_survive_an_export(name, tmp_path):
    tokens = expected(name)["tokens"].copy()
    tokens[0, 3] = 300
    resized = sx.models.resize_vocab(loaded(name), 301)
    for model in (resized, sx.models.with_head(resized, ["bad", "good"], rngs=nnx.Rngs(0), pad_token=0)):
        sx.save_pretrained(model, tmp_path)
        again = sx.load_pretrained(tmp_path, dtype=np.float32)
        assert again.architecture == model.architecture
        np.testing.assert_array_equal(again(tokens), model(tokens))


def test_a_classifier_scores_the_last_token_that_is_no_padding():
    model = sx.models.with_head(
        sx.models.create(config_of("llama"), dtype=np.float32), 3, rngs=nnx.Rngs(0), pad_token=0
    )
    tokens = np.array([[4, 5, 6, 0, 0], [7, 7, 4, 5, 6]])
    want = np.asarray(model.hidden_states(tokens))[0, 2] @ np.asarray(model.score.kernel[...])
    scores = model.classify(tokens, attention_mask=[[1, 1, 1, 1, 1], [0, 0, 1, 1, 1]])
    np.testing.assert_allclose(scores, [want, want], atol=1e-6)
    for job in (lambda: sx.generate(model, tokens, 1), lambda: model.log_probs(tokens, tokens)):
        with pytest.raises(ConfigError, match="scores labels"):
            job()
    with pytest.raises(ConfigError, match="with_head"):
        loaded("llama").classify(tokens)


@slow
@pytest.mark.parametrize("explicit", [False, True])
def test_a_reward_model_has_the_same_gradients_in_flat_shards(explicit):
    def loss(model, tokens):
        rewards = model.classify(tokens)
        return -jax.nn.log_sigmoid(rewards - rewards.mean()).mean()

    def make(model):
        return sx.models.with_head(model, 1, rngs=nnx.Rngs(0))

    tokens = expected("llama")["tokens"].reshape(4, 10)
    mesh = mesh_of(explicit, fsdp=2)
    flat = make(sx.shard(loaded("llama"), sx.Flat("fsdp"), mesh=mesh))
    _, grads = jax.jit(sx.value_and_grad(loss, whole_batch=True))(flat, sx.global_batch(tokens, mesh))
    want = jax.jit(nnx.grad(loss))(make(loaded("llama")), tokens)
    for ours, theirs in zip(jax.tree.leaves(sx.unshard(grads)), jax.tree.leaves(want), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-5)


@pytest.mark.parametrize("count", [0, 2.5, True, 10**12, "3"])
def test_a_count_that_makes_no_sense_is_refused(count):
    with pytest.raises(ConfigError, match="vocab must be"):
        sx.models.resize_vocab(loaded("llama"), count)
    with pytest.raises(ConfigError, match="labels must be"):
        sx.models.with_head(loaded("llama"), count, rngs=nnx.Rngs(0))


@pytest.mark.peers
@pytest.mark.extended
@pytest.mark.parametrize("name", ["llama", "llama_tied", "qwen3_moe"])
def test_transformers_runs_a_resized_model_and_a_classifier(name, tmp_path):
    tokens = expected(name)["tokens"].copy()
    tokens[0, 3], tokens[1, 15:] = 299, 300
    model = sx.models.resize_vocab(sx.shard(loaded(name), sx.Flat("fsdp"), mesh=mesh_of(fsdp=3)), 301)
    sx.save_pretrained(model, tmp_path / "wider")
    np.testing.assert_allclose(peer_logits(tmp_path, tokens, "logits", "wider"), model(tokens), atol=1e-4)
    model = sx.models.with_head(model, 1, rngs=nnx.Rngs(0), pad_token=300)
    sx.save_pretrained(model, tmp_path / "reward")
    theirs = peer_logits(tmp_path, tokens, "classify", "reward")
    np.testing.assert_allclose(theirs, model.classify(tokens), atol=1e-5)
