"""Choosing the next token from logits."""

import dataclasses
import math
import numbers
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np

from shardax.errors import ConfigError

NO_TOKEN = -1
"""What a row draws if its logits are not finite."""


class Drawn(NamedTuple):
    """One step's tokens `[batch]`, on a device or on the host, and their scores if the sampler is `scored`."""

    tokens: Any
    log_probs: Any = None  # by the model
    sampling_log_probs: Any = None  # after the penalty, the temperature and the filters


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Sampler:
    """Draws tokens, greedily if `key` is None. Changing any number but `top_k` needs no new compilation."""

    key: Any = None  # the key's data, as a host array, so that it joins any mesh
    temperature: np.float32 = np.float32(1)  # noqa: RUF009
    top_p: np.float32 | None = None
    min_p: np.float32 | None = None
    penalty: np.float32 | None = None
    seen: jax.Array | None = None  # [batch, vocab]: the tokens that the penalty applies to
    top_k: int | None = dataclasses.field(default=None, metadata={"static": True})
    generator: Any = dataclasses.field(default=None, metadata={"static": True})
    scored: bool = dataclasses.field(default=False, metadata={"static": True})

    @classmethod
    def checked(
        cls,
        temperature: float,
        top_k: int | None,
        top_p: float | None,
        key: jax.Array | None,
        min_p: float | None = None,
        repetition_penalty: float = 1.0,
    ) -> Self:
        """Returns the sampler for the arguments of `generate`."""
        if not isinstance(temperature, numbers.Real) or not 0 <= float(temperature) < math.inf:
            raise ConfigError(f"temperature must be a number of at least 0, but is {temperature!r}.")
        if top_k is not None and (not isinstance(top_k, numbers.Integral) or top_k < 1):
            raise ConfigError(f"top_k must be an integer of at least 1, but is {top_k!r}.")
        if top_p is not None and (not isinstance(top_p, numbers.Real) or not 0 < float(top_p) <= 1):
            raise ConfigError(f"top_p must be above 0 and at most 1, but is {top_p!r}.")
        if min_p is not None and (not isinstance(min_p, numbers.Real) or not 0 <= float(min_p) <= 1):
            raise ConfigError(f"min_p must be from 0 to 1, but is {min_p!r}.")
        if not isinstance(repetition_penalty, numbers.Real) or not 0 < float(repetition_penalty) < math.inf:
            raise ConfigError(
                f"repetition_penalty must be a positive number, and 1 for none, but is {repetition_penalty!r}."
            )
        penalty = None if repetition_penalty == 1 else _positive(repetition_penalty)
        if temperature == 0:
            if (top_k, top_p, min_p) != (None, None, None):
                raise ConfigError(
                    "top_k, top_p and min_p have no effect on greedy decoding. Give a temperature."
                )
            return cls(penalty=penalty)
        if key is None or not _is_one_key(key):
            raise ConfigError(f"Sampling needs a key such as `key=jax.random.key(0)`, but got {key!r}.")
        return cls(
            key=np.asarray(jax.random.key_data(key)),
            temperature=_positive(temperature),
            top_p=None if top_p is None else _positive(top_p),
            min_p=np.float32(min_p) if min_p else None,
            penalty=penalty,
            top_k=None if top_k is None else int(top_k),
            generator=jax.random.key_impl(key),
        )

    def __call__(self, logits: jax.Array, step: jax.Array) -> Drawn:
        """Draws from `logits` `[batch, vocab]`, for the `step`-th new token."""
        logits = logits.astype(jnp.float32)
        penalized = self._penalized(logits)
        if self.key is None:
            tokens = jnp.argmax(penalized, axis=-1).astype(jnp.int32)
            sampling = jnp.zeros(tokens.shape)
        else:
            key = jax.random.fold_in(jax.random.wrap_key_data(self.key, impl=self.generator), step)
            choices, ids = self._choices(penalized)
            index = jax.random.categorical(key, choices).astype(jnp.int32)
            tokens = index if ids is None else _at(ids, index)
            sampling = _at(jax.nn.log_softmax(choices), index)
        # The maximum would not show a NaN, since not every device propagates one.
        is_finite = (logits < jnp.inf).all(axis=-1) & jnp.isfinite(_at(logits, tokens))
        checked = jnp.where(is_finite, tokens, NO_TOKEN)
        if not self.scored:
            return Drawn(checked)
        return Drawn(checked, _at(jax.nn.log_softmax(logits), tokens), sampling)

    def _penalized(self, logits: jax.Array) -> jax.Array:
        if self.seen is None or self.penalty is None:
            return logits
        lowered = jnp.where(logits > 0, logits / self.penalty, logits * self.penalty)
        return jnp.where(self.seen, lowered, logits)

    def _choices(self, logits: jax.Array) -> tuple[jax.Array, jax.Array | None]:
        """Returns the filtered logits, and the token of each, or None if they are still in the vocabulary's order.

        The filters act in transformers' order.
        """
        logits = (logits - logits.max(axis=-1, keepdims=True)) / self.temperature
        tokens = None
        if self.top_k is not None or self.top_p is not None:
            vocab = logits.shape[-1]
            logits, tokens = jax.lax.top_k(logits, min(self.top_k or vocab, vocab))
        if self.top_p is not None:
            probabilities = jax.nn.softmax(logits)
            mass_before = jnp.cumsum(probabilities, axis=-1) - probabilities
            logits = jnp.where(mass_before < self.top_p, logits, -jnp.inf)
        if self.min_p is not None:
            logits = jnp.where(logits >= jnp.log(self.min_p), logits, -jnp.inf)
        return logits, tokens


def _positive(value: float) -> np.float32:
    """Clips `value` so that a device rounds neither it nor its inverse to 0. The draws are the same, without a NaN."""
    return np.float32(min(max(float(value), 2.0**-126), 2.0**126))


def _at(values: jax.Array, index: jax.Array) -> jax.Array:
    return jnp.take_along_axis(values, index[:, None], axis=-1)[:, 0]


def _is_one_key(key: jax.Array) -> bool:
    try:
        return jax.random.key_data(key).ndim == 1
    except TypeError:
        return False
