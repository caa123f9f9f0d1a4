import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import shardax as sx
from shardax.errors import CapacityError, ConfigError, ShapeMismatchError
from shardax.models.generate import compiled_steps
from shardax.models.generate.loop import stream
from shardax.models.generate.sampler import Sampler
from shardax.models.layers.cache import CacheConfig, assign_rings
from tests.models.tiny import HYBRID, NAMES, expected, loaded

QUICK = ("llama", "mistral", "phi3")


def with_cache(name, **settings):
    model = nnx.clone(loaded(name))
    model.cache = CacheConfig(**settings)
    return model


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(n, marks=() if n in QUICK else pytest.mark.slow)
        for n in NAMES
        if n not in ("qwen3_5_moe_vl", "qwen3")
    ],
)
def test_greedy_tokens_match_the_tool_that_wrote_the_checkpoint(name):
    want = expected(name)
    np.testing.assert_array_equal(sx.generate(loaded(name), want["tokens"], max_new_tokens=6), want["greedy"])


@pytest.mark.parametrize("name", ["llama", HYBRID])
@pytest.mark.parametrize("longest_chunk", [512, pytest.param(16, marks=pytest.mark.slow)])
def test_unequal_prompts_continue_as_they_do_without_a_cache(name, longest_chunk, monkeypatch):
    monkeypatch.setattr(compiled_steps, "_LONGEST_CHUNK", longest_chunk)
    model, tokens = loaded(name), expected(name)["tokens"]
    lengths = (tokens.shape[1] - 3, 2)
    new = sx.generate(model, [row[:n] for row, n in zip(tokens, lengths, strict=True)], 3, stop_tokens=())
    for row, length in enumerate(lengths):
        tokens[row, length : length + 3] = new[row]
    likeliest = np.asarray(model(tokens)).argmax(-1)
    np.testing.assert_array_equal(new, [likeliest[row, n - 1 : n + 2] for row, n in enumerate(lengths)])


def test_a_stop_token_ends_its_row_and_the_stream_ends_with_the_last_row():
    model, want = loaded("llama"), expected("llama")
    (first, second), stops = want["greedy"].tolist(), [want["greedy"][0, 1], want["greedy"][1, 3]]
    assert not set(stops) & {first[0], *second[:3]}
    ended = [first[:2] + first[1:2] * 4, second[:4] + second[3:4] * 2]
    np.testing.assert_array_equal(sx.generate(model, want["tokens"], 6, stop_tokens=stops), ended)
    np.testing.assert_array_equal(
        list(stream(model, want["tokens"], 6, stop_tokens=stops)), np.transpose(ended)[:4]
    )


@pytest.mark.parametrize(
    "kind", [int, np.int64, jnp.array, lambda token: {token}, lambda token: jnp.array([token])]
)
def test_a_stop_token_may_come_alone_or_in_any_collection(kind):
    want = expected("llama")
    first = int(want["greedy"][0, 0])
    assert sx.generate(loaded("llama"), want["tokens"], 6, stop_tokens=kind(first))[0].tolist() == [first] * 6


def test_sampling_follows_its_key():
    model, tokens = loaded("llama"), expected("llama")["tokens"]
    keys = jax.random.key(0), jax.random.PRNGKey(0), jax.random.key(1)
    first, again, other = (sx.generate(model, tokens, 6, temperature=1.0, key=key) for key in keys)
    assert (first == again).all() and (first != other).any()


@pytest.mark.parametrize(
    ("temperature", "top_k", "top_p", "weights"),
    [
        (0.5, None, None, [1, 16, 4, 9]),
        (1.0, 3, None, [0, 4, 2, 3]),
        (1.0, None, 0.65, [0, 4, 0, 3]),
        (1.0, 2, 0.5, [0, 1, 0, 0]),
    ],
)
def test_samples_have_the_distribution_that_was_asked_for(temperature, top_k, top_p, weights):
    sampler = Sampler.checked(temperature, top_k, top_p, jax.random.key(0))
    tokens = jax.jit(Sampler.__call__)(sampler, np.tile(np.log([0.1, 0.4, 0.2, 0.3]), (20000, 1)), 0).tokens
    counts = np.bincount(tokens, minlength=4)
    np.testing.assert_allclose(counts / 20000, np.divide(weights, sum(weights)), atol=0.015)
    np.testing.assert_array_equal(counts == 0, np.equal(weights, 0))


@pytest.mark.parametrize(
    ("temperature", "top_p", "probability"), [(1e-40, None, 1), (1.0, 1e-50, 1), (1e39, None, 1 / 2)]
)
def test_settings_beyond_float32_give_their_limit(temperature, top_p, probability):
    sampler = dataclasses.replace(Sampler.checked(temperature, None, top_p, jax.random.key(0)), scored=True)
    drawn = jax.jit(Sampler.__call__)(sampler, np.array([[0, 3, -np.inf]], np.float32), 0)
    np.testing.assert_allclose(np.exp(drawn.sampling_log_probs), [probability], rtol=1e-6)


def test_a_new_prompt_of_a_similar_length_compiles_nothing(caplog):
    model, tokens = loaded("llama"), expected("llama")["tokens"]
    sx.generate(model, tokens, 3)
    with jax.log_compiles():
        sx.generate(nnx.clone(model), [tokens[0, :17], tokens[1, :4]], 9)
        assert not caplog.records
        jax.jit(lambda: 0)()
        assert caplog.records


def test_a_later_call_on_one_device_takes_none_of_the_slow_walks_through_the_modules(monkeypatch):
    model = loaded("llama")
    want = sx.generate(model, [[1, 2, 3]], 2)
    monkeypatch.delattr(nnx, "split")
    monkeypatch.delattr(nnx.Module, "eval")
    np.testing.assert_array_equal(sx.generate(model, [[1, 2, 3]], 2), want)


def test_a_step_donates_its_cache():
    tokens = expected("llama")["tokens"]
    run = compiled_steps.Decoding(loaded("llama"), Sampler(), np.array([20, 20]), 6)
    first = run.read(list(tokens), 0)
    before = jax.tree.leaves(run._states)
    run.advance(first.tokens, 1)
    assert all(pool.is_deleted() for pool in before)


def test_a_cache_holds_exactly_its_blocks():
    model, want = with_cache("llama", block_size=5, blocks=5), expected("llama")
    np.testing.assert_array_equal(sx.generate(model, want["tokens"], 6), want["greedy"])
    with pytest.raises(CapacityError, match=r"20 tokens and 7 more.* 6 blocks of 5.* allows 5"):
        stream(model, want["tokens"], 7)


def test_a_cache_has_the_dtype_that_was_asked_for():
    want = expected("llama")
    run = compiled_steps.Decoding(with_cache("llama", dtype="float16"), Sampler(), np.array([20, 20]), 6)
    np.testing.assert_array_equal(run.read(list(want["tokens"]), 0).tokens, want["greedy"][:, 0])
    assert {pages.entries.dtype for pages, _ in run._states} == {jnp.dtype("float16")}


def test_sequences_get_blocks_of_their_own_and_no_more_than_they_need():
    rng = np.random.default_rng(0)
    for _ in range(200):
        lengths, size, new = (
            rng.integers(1, 900, rng.integers(1, 6)),
            int(rng.integers(1, 40)),
            int(rng.integers(1, 50)),
        )
        window = rng.choice([None, int(rng.integers(1, 900))])
        rings, slots = assign_rings(CacheConfig(block_size=size), lengths, new, window)
        starts, sizes = rings.T
        assert starts[0] >= 0 and (starts + sizes <= [*starts[1:], slots]).all()
        whole_blocks = np.ceil((lengths + new - 1) / size) * size
        np.testing.assert_array_equal(sizes, np.minimum(whole_blocks, window or np.inf))


def test_a_sliding_window_keeps_only_its_tokens_and_continues_as_without_a_cache(monkeypatch):
    monkeypatch.setattr(compiled_steps, "_LONGEST_CHUNK", 16)
    model, prompts = loaded("mistral"), list(expected("mistral")["tokens"])
    window = model.architecture.layers[0].mixer.window
    run = compiled_steps.Decoding(model, Sampler(), np.array([20, 20]), 10_000)
    assert {len(pages.entries) for pages, _ in run._abstract_states} == {2 * window} and window < 16
    prompts[1] = prompts[1][:3]
    new = sx.generate(model, prompts, 2 * window, stop_tokens=())
    rows = [np.pad(np.append(*row), (0, 20 - len(row[0]))) for row in zip(prompts, new, strict=True)]
    likeliest = np.asarray(model(np.stack(rows))).argmax(-1)
    np.testing.assert_array_equal(new, [likeliest[0, 19:-1], likeliest[1, 2 : 2 + 2 * window]])


@pytest.mark.parametrize(
    "settings", [{"blocks": 0}, {"block_size": 0}, {"blocks": 1.5}, {"dtype": "int8"}, {"dtype": "x"}]
)
def test_a_cache_that_can_hold_nothing_is_refused(settings):
    with pytest.raises(ConfigError, match=next(iter(settings))):
        CacheConfig(**settings)


def test_generating_under_jit_is_refused():
    with pytest.raises(ConfigError, match="outside jit"):
        jax.jit(lambda model: sx.generate(model, [[1]], 1))(loaded("llama"))


def test_no_new_tokens_is_an_empty_result():
    assert sx.generate(loaded("llama"), [[1], [2, 3]], 0).shape == (2, 0)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"tokens": [1, 2]}, ShapeMismatchError, "batch of one"),
        ({"tokens": [[1], []]}, ShapeMismatchError, "Prompt 1"),
        ({"tokens": "Hello"}, ShapeMismatchError, "token ids"),
        ({"tokens": [[500]]}, ConfigError, "outside the vocabulary"),
        ({"max_new_tokens": -1}, ConfigError, "max_new_tokens"),
        ({"temperature": 0.7}, ConfigError, "needs a key"),
        ({"temperature": -1}, ConfigError, "temperature"),
        ({"top_k": 5}, ConfigError, "Give a temperature"),
        ({"temperature": 1, "top_p": 0}, ConfigError, "top_p"),
        ({"stop_tokens": ["</s>"]}, ConfigError, "stop_tokens"),
        ({"stop_tokens": [[1, 2], [3, 4]]}, ConfigError, "not sequences"),
        ({"tokens": [[[1], [2, 3]]]}, ShapeMismatchError, "differ in length"),
        ({"temperature": 1, "key": np.array(0)}, ConfigError, "needs a key"),
        ({"temperature": 1, "key": np.zeros((3, 2), np.uint32)}, ConfigError, "needs a key"),
    ],
)
def test_bad_arguments_are_refused(arguments, error, message):
    with pytest.raises(error, match=message):
        sx.generate(loaded("llama"), **{"tokens": [[1]], "max_new_tokens": 2} | arguments)


def test_a_cache_takes_narrow_numpy_integers():
    narrow, plain = (CacheConfig(block_size=kind(2), blocks=kind(100)) for kind in (np.int8, int))
    assert (
        assign_rings(narrow, np.array([150]), 9, None)[1]
        == assign_rings(plain, np.array([150]), 9, None)[1]
        > 0
    )


def test_min_p_cuts_after_the_temperature_and_top_p():
    logits = np.log([[0.1, 0.4, 0.2, 0.3]] * 2000)

    def kept(temperature, top_p, min_p):
        sampler = Sampler.checked(temperature, None, top_p, jax.random.key(0), min_p)
        return set(jax.jit(Sampler.__call__)(sampler, logits, 0).tokens.tolist())

    assert kept(1, None, 0.45) == {1, 2, 3}
    assert kept(0.5, None, 0.45) == {1, 3}
    assert kept(1, 0.43, 0.45) == {1, 3}  # after min_p, the first alone would reach 0.43
    assert kept(1, None, 1) == {1}


def test_a_repetition_penalty_covers_the_prompt_and_the_new_tokens():
    model, tokens = loaded("llama"), expected("llama")["tokens"]
    lengths = (tokens.shape[1] - 6, 3)
    prompts = [row[:length] for row, length in zip(tokens, lengths, strict=True)]
    new = sx.generate(model, prompts, 6, repetition_penalty=5.0, stop_tokens=())
    assert (new != sx.generate(model, prompts, 6, stop_tokens=())).any()
    for row, length in enumerate(lengths):
        tokens[row, length : length + 6] = new[row]
    logits = np.array(model(tokens))
    for row, length in enumerate(lengths):
        for end in range(length, length + 6):
            own, seen = logits[row, end - 1], tokens[row, :end]
            own[seen] = np.where(own[seen] > 0, own[seen] / 5, own[seen] * 5)
            assert own.argmax() == tokens[row, end]


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_logits_that_are_not_finite_raise(value):
    model = nnx.clone(loaded("llama"))
    model.norm.scale[...] = model.norm.scale[...].at[0].set(value)
    with pytest.raises(sx.errors.RangeError, match=r"row 0 .* new token 1"):
        sx.generate(model, expected("llama")["tokens"], 6)


@pytest.mark.parametrize("temperature", [0, 1])
def test_one_nan_among_the_logits_draws_no_token(temperature):
    sampler = Sampler.checked(temperature, None, None, jax.random.key(0))
    logits = np.array([[0, 90, np.nan], [0, 90, -np.inf]], np.float32)
    assert jax.jit(Sampler.__call__)(sampler, logits, 0).tokens.tolist() == [-1, 1]


@pytest.mark.slow
def test_generation_applies_no_dropout_and_leaves_the_model_training():
    model = sx.nn.add_lora(loaded("llama"), "*.v_proj", rank=4, dropout=0.9, rngs=nnx.Rngs(0))
    nnx.update(model, jax.tree.map(jnp.ones_like, nnx.state(model, nnx.LoRAParam)))
    tokens = expected("llama")["tokens"]
    drawn = sx.models.sample(model, tokens, 1, temperature=0)
    assert model.layers[0].self_attn.v_proj.lora.is_dropping
    model.eval()
    np.testing.assert_allclose(
        drawn.log_probs[:, 0], jax.nn.log_softmax(model(tokens)[:, -1]).max(-1), atol=1e-3
    )
