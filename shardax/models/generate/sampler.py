"""Choosing the next token from logits."""

import dataclasses
import math
import numbers
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np

from shardax.errors import ConfigError


class Drawn(NamedTuple):
    """One token for each row. The log-probabilities are None unless the sampler is `scored`."""

    tokens: Any
    log_probs: Any = None  # by the model
    sampling_log_probs: Any = None  # after temperature, `top_k` and `top_p`


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Sampler:
    """Greedy if `key` is None. A new temperature, `top_p` or key needs no new compile."""

    key: Any = None  # the key's data, as a host array, so that it joins any mesh
    temperature: Any = None
    top_p: Any = None
    top_k: int | None = dataclasses.field(default=None, metadata={"static": True})
    generator: Any = dataclasses.field(default=None, metadata={"static": True})
    scored: bool = dataclasses.field(default=False, metadata={"static": True})

    @classmethod
    def checked(cls, temperature: float, top_k: int | None, top_p: float | None, key: Any) -> Self:
        """The sampler for the arguments of `generate`."""
        if not isinstance(temperature, numbers.Real) or not 0 <= float(temperature) < math.inf:
            raise ConfigError(f"temperature must be a number of at least 0, but is {temperature!r}.")
        if top_k is not None and (not isinstance(top_k, numbers.Integral) or top_k < 1):
            raise ConfigError(f"top_k must be an integer of at least 1, but is {top_k!r}.")
        if top_p is not None and (not isinstance(top_p, numbers.Real) or not 0 < float(top_p) <= 1):
            raise ConfigError(f"top_p must be above 0 and at most 1, but is {top_p!r}.")
        if temperature == 0:
            if top_k is not None or top_p is not None:
                raise ConfigError("top_k and top_p have no effect on greedy decoding. Give a temperature.")
            return cls()
        if not _is_one_key(key):
            raise ConfigError(f"Sampling needs a key such as `key=jax.random.key(0)`, but got {key!r}.")
        return cls(
            np.asarray(jax.random.key_data(key)),
            _positive(temperature),
            None if top_p is None else _positive(top_p),
            None if top_k is None else int(top_k),
            jax.random.key_impl(key),
        )

    def __call__(self, logits: jax.Array, step: jax.Array) -> Drawn:
        """Draws from `logits` `[batch, vocab]`, for the `step`-th new token."""
        logits = logits.astype(jnp.float32)
        if self.key is None:
            tokens = jnp.argmax(logits, axis=-1).astype(jnp.int32)
            sampling = jnp.zeros(tokens.shape)
        else:
            key = jax.random.fold_in(jax.random.wrap_key_data(self.key, impl=self.generator), step)
            choices, ids = self._choices(logits)
            index = jax.random.categorical(key, choices).astype(jnp.int32)
            tokens, sampling = (
                index if ids is None else _at(ids, index),
                _at(jax.nn.log_softmax(choices), index),
            )
        return (
            Drawn(tokens, _at(jax.nn.log_softmax(logits), tokens), sampling) if self.scored else Drawn(tokens)
        )

    def _choices(self, logits: jax.Array) -> tuple[jax.Array, jax.Array | None]:
        """The logits to draw from, and their tokens unless those are all."""
        logits = (logits - logits.max(axis=-1, keepdims=True)) / self.temperature
        if self.top_k is None and self.top_p is None:
            return logits, None
        best, tokens = jax.lax.top_k(logits, min(self.top_k or logits.shape[-1], logits.shape[-1]))
        if self.top_p is not None:
            probabilities = jax.nn.softmax(best)
            better = jnp.cumsum(probabilities, axis=-1) - probabilities
            best = jnp.where(better < self.top_p, best, -jnp.inf)
        return best, tokens


def _positive(value: float) -> np.float32:
    """Devices round a smaller number, or a larger one's inverse, to 0. These draw as it would, but with no NaN."""
    return np.float32(min(max(float(value), 2.0**-126), 2.0**126))


def _at(values: jax.Array, index: jax.Array) -> jax.Array:
    return jnp.take_along_axis(values, index[:, None], axis=-1)[:, 0]


def _is_one_key(key: Any) -> bool:
    try:
        return jax.random.key_data(key).ndim == 1
    except TypeError:
        return False
