import jax
import numpy as np
import pytest

from shardax.models.layers.delta_rule import chunked, recurrent_step

compiled = jax.jit(chunked, static_argnames="chunk_size")


def inputs(time, seed=0, fastest_decay=3.0):
    rng = np.random.default_rng(seed)
    query, key = (rng.normal(size=(2, time, 3, 4)) for _ in range(2))
    key /= np.linalg.norm(key, axis=-1, keepdims=True)
    gates = -rng.uniform(0, fastest_decay, (2, time, 3)), rng.uniform(size=(2, time, 3))
    arrays = rng.normal(size=(2, 3, 4, 5)), query, key, rng.normal(size=(2, time, 3, 5)), *gates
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
def test_the_chunked_and_recurrent_forms_agree_with_the_definition(time):
    state, *tokens = arrays = inputs(time)
    outputs = []
    for step in range(time):
        state, output = jax.jit(recurrent_step)(state, *(part[:, step] for part in tokens))
        outputs.append(output)
    assert_close((state, np.stack(outputs, axis=1)), by_definition(*arrays))
    assert_close(compiled(*arrays, chunk_size=8), by_definition(*arrays))


def test_a_new_segment_starts_from_nothing_wherever_it_falls_in_a_chunk():
    for seed in range(20):
        arrays, starts = (
            inputs(19, seed, fastest_decay=0.3),
            np.random.default_rng(seed).random((2, 19)) < 0.15,
        )
        starts[:, 0] = False
        segments = starts.cumsum(axis=1, dtype=np.int32)
        assert_close(compiled(*arrays, segments, chunk_size=8), by_definition(*arrays, segments))


def test_repeated_keys_and_extreme_decays_stay_accurate():
    arrays = inputs(64, fastest_decay=0.01)
    arrays[2][:] = arrays[2][:, :1]
    arrays[4][:, 5] = -1e5
    arrays[5][:] = 1
    assert_close(compiled(*arrays), by_definition(*arrays))
