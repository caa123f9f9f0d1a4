import jax
import jax.numpy as jnp
import numpy as np
import pytest

from shardax.models.layers import delta_rule
from shardax.models.layers.delta_rule import chunked, recurrent_step


@pytest.fixture
def compiled(monkeypatch):
    def with_sizes(chunk, span=1024):
        monkeypatch.setattr(delta_rule, "CPU_SIZES", (chunk, span))
        return jax.jit(lambda *arrays: chunked(*arrays))

    return with_sizes


def inputs(time, seed=0, fastest_decay=3.0, key_dim=4):
    rng = np.random.default_rng(seed)
    query, key = (rng.normal(size=(2, time, 3, key_dim)) for _ in range(2))
    key /= np.linalg.norm(key, axis=-1, keepdims=True)
    gates = -rng.uniform(0, fastest_decay, (2, time, 3)), rng.uniform(size=(2, time, 3))
    arrays = rng.normal(size=(2, 3, key_dim, 5)), query, key, rng.normal(size=(2, time, 3, 5)), *gates
    return [array.astype(np.float32) for array in arrays]


def by_definition(state, query, key, value, log_decay, rate, segments=None):
    state, outputs = state.astype(np.float64), np.zeros(value.shape)
    for row, step, head in np.ndindex(log_decay.shape):
        at = row, step, head
        if segments is not None and step and segments[row, step] != segments[row, step - 1]:
            state[row, head] = 0
        state[row, head] *= np.exp(log_decay[at])
        state[row, head] += np.outer(key[at], rate[at] * (value[at] - key[at] @ state[row, head]))
        outputs[at] = query[at] @ state[row, head]
    return state, outputs


def assert_close(got, want):
    for ours, theirs in zip(got, want, strict=True):
        np.testing.assert_allclose(ours, theirs, atol=2e-5)


@pytest.mark.parametrize("time", [3, 19])
def test_the_chunked_and_recurrent_forms_agree_with_the_definition(compiled, time):
    state, *tokens = arrays = inputs(time)
    outputs = []
    for step in range(time):
        state, output = jax.jit(recurrent_step)(state, *(part[:, step] for part in tokens))
        outputs.append(output)
    assert_close((state, np.stack(outputs, axis=1)), by_definition(*arrays))
    assert_close(compiled(8)(*arrays), by_definition(*arrays))


def test_a_new_segment_starts_from_nothing_wherever_it_falls_in_a_chunk(compiled):
    run = compiled(4, span=8)
    for seed in range(20):
        arrays, starts = (
            inputs(19, seed, fastest_decay=0.3),
            np.random.default_rng(seed).random((2, 19)) < 0.15,
        )
        starts[:, 0] = False
        segments = starts.cumsum(axis=1, dtype=np.int32)
        assert_close(run(*arrays, segments), by_definition(*arrays, segments))


def test_repeated_keys_and_extreme_decays_stay_accurate(compiled):
    arrays = inputs(128, fastest_decay=0.01)
    arrays[2][:] = arrays[2][:, :1]
    arrays[4][:, 5] = -1e5
    arrays[4][:, 10:70] = -77.7
    arrays[5][:] = 1
    assert_close(compiled(128)(*arrays), by_definition(*arrays))


def token_by_token(state, *tokens):
    tokens = [part.swapaxes(0, 1) for part in tokens]
    state, outputs = jax.lax.scan(lambda state, token: recurrent_step(state, *token), state, tokens)
    return state, outputs.swapaxes(0, 1)


@pytest.mark.slow
@pytest.mark.parametrize(("dtype", "tolerance"), [(jnp.float32, 1e-5), (jnp.bfloat16, 1e-2)])
def test_heads_that_share_keys_have_the_recurrent_forms_outputs_and_gradients(compiled, dtype, tolerance):
    state, query, key, value, *gates = inputs(600, fastest_decay=0.02, key_dim=128)  # as published
    narrow = [jnp.asarray(array, dtype) for array in (query[:, :, :1], key[:, :, :1], value)]

    def results(rule, *arrays):
        (_, outputs), pull_back = jax.vjp(rule, *arrays)
        return outputs, *pull_back((np.ones_like(state), np.cos(value)))

    found = results(compiled(*delta_rule.ACCELERATOR_SIZES), state, *narrow, *gates)
    wanted = results(jax.jit(token_by_token), state, *(array.astype(jnp.float32) for array in narrow), *gates)
    for ours, theirs in zip(found, wanted, strict=True):
        assert np.linalg.norm(np.float32(ours) - theirs) <= tolerance * np.linalg.norm(theirs)
