"""Sampling for reinforcement learning: several continuations of each prompt, with their probabilities."""

import dataclasses
import numbers
from collections.abc import Sequence

import jax
import numpy as np

from shardax.errors import ConfigError
from shardax.layouts.derived import current_splits
from shardax.layouts.trees import flatten
from shardax.models.auto_meshes import mesh_of
from shardax.models.decoder import Decoder
from shardax.models.generate.loop import Embeddings, Prompts, checked_request, draws, prompt_embeddings
from shardax.models.generate.sampler import Sampler

MAX_ROWS = 2**20


@dataclasses.dataclass(frozen=True, eq=False)
class Samples:
    """The result of `sx.models.sample`, with a row for each continuation. Those of one prompt are adjacent.

    Attributes:
        tokens: `[rows, max_new_tokens]`. A stop token fills the rest of its row.
        log_probs: Each token's log-probability, as `model.log_probs` gives it, and 0 after the end.
        sampling_log_probs: The same after the penalty, the temperature and the filters, as the token was drawn.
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
    tokens: Prompts,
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
        embeddings = [embedded for embedded in embeddings for _ in range(samples)]
    steps = draws(model, rows, max_new_tokens, sampler, stops, _row_axes(model, batch_axes), embeddings)

    shape = len(rows), max_new_tokens
    new_tokens = np.zeros(shape, np.int32)
    log_probs = np.zeros(shape, np.float32)
    sampling_log_probs = np.zeros(shape, np.float32)
    step = -1
    for step, drawn in enumerate(steps):
        new_tokens[:, step] = drawn.tokens
        log_probs[:, step] = drawn.log_probs
        sampling_log_probs[:, step] = drawn.sampling_log_probs
    new_tokens[:, step + 1 :] = new_tokens[:, step : step + 1]  # if all rows stopped early
    stop_counts = np.isin(new_tokens, stops).sum(axis=1)
    repeated_stops = np.maximum(stop_counts - 1, 0)
    lengths = (max_new_tokens - repeated_stops).astype(np.int32)
    return Samples(
        new_tokens, log_probs, sampling_log_probs, lengths, np.where(stop_counts, "stop", "length")
    )


def _row_axes(model: Decoder, batch_axes: str | Sequence[str] | None) -> tuple[str, ...]:
    """Returns the mesh axes that split the rows: `batch_axes`, or all that split no weight."""
    mesh = mesh_of(model)
    sizes = {} if mesh is None else mesh.shape
    leaves, _ = flatten(model)
    taken: set[str] = set()
    for leaf in leaves:
        taken.update(*current_splits(leaf))
    free = [name for name in sizes if name not in taken]
    if batch_axes is None:
        names = free
    elif isinstance(batch_axes, str):
        names = [batch_axes]
    else:
        names = list(batch_axes)
    if len(set(names).intersection(free)) < len(names):
        raise ConfigError(
            f"batch_axes is {batch_axes!r}, but the axes of the model's mesh that split no weight are {free}."
        )
    return tuple(name for name in names if sizes[name] > 1)
