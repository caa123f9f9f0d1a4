"""Sampling for reinforcement learning: several continuations of each prompt, with their probabilities."""

import dataclasses
import numbers
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from shardax.errors import ConfigError
from shardax.layouts.derived import current_splits
from shardax.layouts.trees import flatten
from shardax.models.auto_meshes import mesh_of
from shardax.models.decoder import Decoder
from shardax.models.generate.loop import Embeddings, checked_request, draws, prompt_embeddings
from shardax.models.generate.sampler import Sampler

MAX_ROWS = 2**20


@dataclasses.dataclass(frozen=True, eq=False)
class Samples:
    """Continuations, a row for each. Those of one prompt are neighbours.

    Attributes:
        tokens: `[rows, max_new_tokens]`. A stop token fills the rest of its row.
        log_probs: The model's own for each token, as `model.log_probs` gives them, and 0 after the end.
        sampling_log_probs: Those with which they were drawn, after the penalty, the temperature and the filters.
        lengths: `[rows]`, with the stop token.
        stop_reasons: `[rows]`: "stop" after a stop token, and "length" at `max_new_tokens`.
    """

    tokens: np.ndarray
    log_probs: np.ndarray
    sampling_log_probs: np.ndarray
    lengths: np.ndarray
    stop_reasons: np.ndarray

    @property
    def mask(self) -> np.ndarray:
        """`[rows, max_new_tokens]`: True up to each row's length."""
        return np.arange(self.tokens.shape[1]) < self.lengths[:, None]


def sample(
    model: Decoder,
    tokens: Any,
    max_new_tokens: int,
    *,
    samples: int = 1,
    temperature: float = 1.0,
    top_k: int | None = None,
    top_p: float | None = None,
    min_p: float | None = None,
    repetition_penalty: float = 1.0,
    key: jax.Array | None = None,
    stop_tokens: int | Sequence[int] | None = None,
    inputs_embeds: Embeddings | None = None,
    batch_axes: str | Sequence[str] | None = None,
) -> Samples:
    """Returns `samples` continuations of each prompt. The other arguments are those of `sx.generate`.

        out = sx.models.sample(sampler, prompts, 256, samples=8, key=jax.random.key(step))

    Rows and their cache are split over the mesh's `batch_axes`: by default, those that split no weight or
    only cut flat shards. Any number of rows will do. Every process gives all prompts, and gets all rows.
    """
    prompts, stops = checked_request(model, tokens, max_new_tokens, stop_tokens)
    most = max(1, MAX_ROWS // len(prompts))
    if isinstance(samples, bool) or not isinstance(samples, numbers.Integral) or not 0 < int(samples) <= most:
        raise ConfigError(f"samples must be an integer from 1 to {most:,}, but is {samples!r}.")
    sampler = Sampler.checked(temperature, top_k, top_p, key, min_p, repetition_penalty)
    sampler = dataclasses.replace(sampler, scored=True)
    rows = [prompt for prompt in prompts for _ in range(samples)]
    embeddings = prompt_embeddings(model, prompts, inputs_embeds)
    if embeddings is not None:
        embeddings = [own for own in embeddings for _ in range(samples)]
    steps = draws(model, rows, max_new_tokens, sampler, stops, _row_axes(model, batch_axes), embeddings)

    shape = len(rows), max_new_tokens
    new = np.zeros(shape, np.int32)
    own = np.zeros(shape, np.float32)
    sampling = np.zeros(shape, np.float32)
    step = -1
    for step, drawn in enumerate(steps):
        new[:, step], own[:, step], sampling[:, step] = drawn
    new[:, step + 1 :] = new[:, step : step + 1]
    stopped = np.isin(new, stops).sum(axis=1)
    lengths = (max_new_tokens - np.maximum(stopped - 1, 0)).astype(np.int32)
    return Samples(new, own, sampling, lengths, np.where(stopped, "stop", "length"))


def _row_axes(model: Decoder, given: str | Sequence[str] | None) -> tuple[str, ...]:
    mesh = mesh_of(model)
    taken = {name for leaf in flatten(model)[0] for names in current_splits(leaf) for name in names}
    free = [name for name in (mesh.axis_names if mesh else ()) if name not in taken]
    names = free if given is None else [given] if isinstance(given, str) else list(given)
    if len(set(names).intersection(free)) < len(names):
        raise ConfigError(
            f"batch_axes is {given!r}, but the axes of the model's mesh that split no weight are {free}."
        )
    return tuple(name for name in names if mesh and mesh.shape[name] > 1)
