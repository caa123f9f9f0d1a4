"""Generating tokens from prompts."""

import numbers
from collections.abc import Collection, Iterator, Sequence

import jax
import numpy as np
from jax.typing import ArrayLike

from shardax.errors import ConfigError, RangeError, ShapeMismatchError
from shardax.models.decoder import Decoder, require_language_model
from shardax.models.generate.compiled_steps import Decoding, row_groups
from shardax.models.generate.sampler import NO_TOKEN, Drawn, Sampler
from shardax.models.token_rows import TokenInputs, checked_embeddings, checked_rows, rectangular

Embeddings = jax.Array | np.ndarray | Sequence[jax.Array | np.ndarray]
Prompts = jax.Array | np.ndarray | Sequence[Sequence[int] | jax.Array | np.ndarray]


def generate(
    model: Decoder,
    tokens: Prompts,
    max_new_tokens: int,
    *,
    temperature: float = 0.0,
    top_k: int | None = None,
    top_p: float | None = None,
    min_p: float | None = None,
    repetition_penalty: float = 1.0,
    key: jax.Array | None = None,
    stop_tokens: int | Sequence[int] | None = None,
    inputs_embeds: Embeddings | None = None,
) -> np.ndarray:
    """Returns the tokens `[batch, max_new_tokens]` that continue each prompt.

        new_tokens = sx.generate(model, [[1, 5, 9], [1, 7]], max_new_tokens=8)

    Args:
        model: From `sx.load_pretrained` or `sx.models.create`. Flat or ragged weights are gathered a layer
            at a time for the prompts, and then once, if that takes at most half of a device's memory.
        tokens: The prompts: an array `[batch, time]`, or a list of lists of any lengths, without padding.
        max_new_tokens: How many tokens to generate at most.
        temperature: 0 takes the likeliest token. Any other samples, and needs `key`.
        top_k: Samples among this many of the likeliest tokens.
        top_p: Samples among the fewest likeliest tokens, of those `top_k`, whose probabilities reach this.
        min_p: Samples among the tokens that are at least this share as likely as the likeliest.
        repetition_penalty: Divides the positive logits of the tokens so far, the prompt's too, and multiplies
            their negative ones.
        key: A JAX random key.
        stop_tokens: A sequence ends with the first of these, which then fills the rest of its row.
            None takes the model's end tokens, and `()` never stops early.
        inputs_embeds: `[time, hidden]` for each prompt, in the place of the embeddings of its tokens.

    Raises:
        CapacityError: If a prompt and its continuation would not fit the model's cache.
        RangeError: If the model's logits are not finite.
    """
    prompts, stops = checked_request(model, tokens, max_new_tokens, stop_tokens)
    embeddings = prompt_embeddings(model, prompts, inputs_embeds)
    sampler = Sampler.checked(temperature, top_k, top_p, key, min_p, repetition_penalty)
    steps = [drawn.tokens for drawn in draws(model, prompts, max_new_tokens, sampler, stops, (), embeddings)]
    if not steps:
        return np.zeros((len(tokens), 0), np.int32)
    after_the_end = [steps[-1]] * (max_new_tokens - len(steps))
    return np.stack(steps + after_the_end, axis=1)


def stream(
    model: Decoder,
    tokens: Prompts,
    max_new_tokens: int,
    *,
    temperature: float = 0.0,
    top_k: int | None = None,
    top_p: float | None = None,
    min_p: float | None = None,
    repetition_penalty: float = 1.0,
    key: jax.Array | None = None,
    stop_tokens: int | Sequence[int] | None = None,
    inputs_embeds: Embeddings | None = None,
) -> Iterator[np.ndarray]:
    """Yields each step's tokens `[batch]` until every sequence has ended. The arguments are those of `sx.generate`."""
    prompts, stops = checked_request(model, tokens, max_new_tokens, stop_tokens)
    embeddings = prompt_embeddings(model, prompts, inputs_embeds)
    sampler = Sampler.checked(temperature, top_k, top_p, key, min_p, repetition_penalty)
    return (drawn.tokens for drawn in draws(model, prompts, max_new_tokens, sampler, stops, (), embeddings))


def checked_request(
    model: Decoder, tokens: Prompts, max_new_tokens: int, stop_tokens: int | Sequence[int] | None
) -> tuple[list[np.ndarray], np.ndarray]:
    """Returns the prompts and the stop tokens, as arrays."""
    if not isinstance(model, Decoder):
        raise ConfigError(
            f"Expected a model from sx.load_pretrained or sx.models.create, not {type(model).__name__}."
        )
    require_language_model(model, "Generation")
    if not isinstance(max_new_tokens, numbers.Integral) or max_new_tokens < 0:
        raise ConfigError(f"max_new_tokens must be an integer of at least 0, but is {max_new_tokens!r}.")
    return _prompts(tokens, model.architecture.vocab), _stop_tokens(model, stop_tokens)


def prompt_embeddings(
    model: Decoder, prompts: list[np.ndarray], inputs_embeds: Embeddings | None
) -> list[np.ndarray] | None:
    """Returns the `inputs_embeds` of each prompt, on the host."""
    if inputs_embeds is None:
        return None
    if isinstance(inputs_embeds, jax.Array):
        inputs_embeds = np.asarray(inputs_embeds)
    rows = [np.asarray(row) for row in inputs_embeds]
    if len(rows) != len(prompts):
        raise ShapeMismatchError(f"inputs_embeds has {len(rows)} rows, but there are {len(prompts)} prompts.")
    embeddings = []
    for prompt, row in zip(prompts, rows, strict=True):
        _, checked = checked_embeddings(prompt[None], row[None], model.architecture, model.dtype)
        embeddings.append(np.asarray(checked[0]))
    return embeddings


def draws(
    model: Decoder,
    prompts: list[np.ndarray],
    count: int,
    sampler: Sampler,
    stops: np.ndarray,
    row_axes: tuple[str, ...] = (),
    embeddings: Sequence[np.ndarray] | None = None,
) -> Iterator[Drawn]:
    """Yields what each of up to `count` steps draws, on the host. A row that has ended repeats its last token."""
    if count == 0:
        return iter(())
    rows = len(prompts)
    fillers = -rows % row_groups(model, row_axes)  # so that the devices divide the batch
    prompts = prompts + [prompts[-1]] * fillers
    lengths = np.array([len(prompt) for prompt in prompts])
    decoding = Decoding(model, sampler, lengths, count, row_axes, embeddings)
    return _steps(decoding, prompts, rows, count, stops, _rereading_steps(model, lengths))


def _steps(
    decoding: Decoding,
    prompts: list[np.ndarray],
    rows: int,
    count: int,
    stops: np.ndarray,
    rereading: set[int],
) -> Iterator[Drawn]:
    """Runs the loop of `draws`. The first `rows` prompts are real. At the steps `rereading`, the cache is rebuilt."""
    pending = decoding.read(prompts, 0)
    produced = np.zeros((count, len(prompts)), np.int32)
    ended = np.arange(len(prompts)) >= rows  # the others only fill the devices
    for step in range(count):
        current = pending
        following = step + 1
        if following < count and following not in rereading:
            pending = decoding.advance(current.tokens, following)  # runs while the caller has this token
        produced[step] = np.where(ended, produced[step - 1], np.asarray(current.tokens))
        if NO_TOKEN in produced[step]:
            raise _not_finite(int(np.argmax(produced[step] == NO_TOKEN)), step)
        drawn = Drawn(
            produced[step, :rows].copy(),
            _host_scores(current.log_probs, ended, rows),
            _host_scores(current.sampling_log_probs, ended, rows),
        )
        ended |= np.isin(produced[step], stops)
        yield drawn
        if ended.all():
            return
        if following < count and following in rereading:
            so_far = [np.append(prompt, produced[:following, row]) for row, prompt in enumerate(prompts)]
            pending = decoding.read(so_far, following)


def _host_scores(scores: ArrayLike | None, ended: np.ndarray, rows: int) -> np.ndarray | None:
    """Returns the scores of the first `rows`, with 0 for those that have ended."""
    if scores is None:
        return None
    return np.where(ended, 0, np.asarray(scores))[:rows]


def _not_finite(row: int, step: int) -> RangeError:
    return RangeError(
        f"The logits of row {row} are NaN or infinite at new token {step + 1}. If the model or its cache is in "
        "float16, it may have overflowed: load it with dtype=jnp.bfloat16. Otherwise its weights may hold a NaN."
    )


def _rereading_steps(model: Decoder, lengths: np.ndarray) -> set[int]:
    """Returns the steps at which a sequence switches to its long rotary frequencies, which makes its cache stale."""
    steps: set[int] = set()
    for layer in set(model.architecture.layers):
        rotary = getattr(layer.mixer, "rotary", None)
        if rotary is not None and rotary.long_after is not None:
            steps.update(rotary.long_after + 1 - int(length) for length in lengths)
    return steps


def _prompts(tokens: Prompts, vocab: int) -> list[np.ndarray]:
    if isinstance(tokens, jax.Array):
        tokens = np.asarray(tokens)
    if isinstance(tokens, str) or not hasattr(tokens, "__len__") or not len(tokens):
        raise ShapeMismatchError(f"Expected a batch of prompts as token ids, but got {tokens!r}.")
    prompts = [np.asarray(rectangular(prompt, "a prompt")) for prompt in tokens]
    for row, prompt in enumerate(prompts):
        if prompt.ndim != 1 or not prompt.size:
            raise ShapeMismatchError(
                f"Prompt {row} must be a list of at least one token id, but has shape {prompt.shape}. "
                "Give one prompt as a batch of one: `[ids]`."
            )
    checked = []
    for prompt in prompts:
        batch, _ = checked_rows(prompt[None], TokenInputs(), vocab)
        checked.append(np.asarray(batch[0]))
    return checked


def _stop_tokens(model: Decoder, stop_tokens: int | Sequence[int] | None) -> np.ndarray:
    if stop_tokens is None:
        stop_tokens = () if model.origin is None else model.origin.end_tokens
    if isinstance(stop_tokens, np.ndarray | jax.Array):
        stop_tokens = stop_tokens.tolist()
    stops = list(stop_tokens) if isinstance(stop_tokens, Collection) else [stop_tokens]
    if any(np.ndim(stop) for stop in stops):
        raise ConfigError(f"stop_tokens must be single token ids, not sequences, but is {stop_tokens!r}.")
    ids = np.array(stops)
    if ids.size and not np.issubdtype(ids.dtype, np.integer):
        raise ConfigError(f"stop_tokens must be token ids, but is {stop_tokens!r}.")
    return ids
