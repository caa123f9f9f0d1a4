"""The rows that a model is calibrated or scored on: arrays, a text file, or text that the model samples."""

import math
import os
import reprlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from shardax import distributed
from shardax.aliases import Tree
from shardax.calibration.devices import Devices
from shardax.errors import ConfigError
from shardax.io.files.file import checksum
from shardax.models.decoder import Decoder
from shardax.models.generate.loop import generate
from shardax.models.token_rows import TokenInputs, checked_rows
from shardax.models.tokenizer import tokenizer_of

Rows: TypeAlias = str | os.PathLike[str] | Tree
"""The path of a text file, or an array or a pytree of arrays whose first axis counts the rows."""

SELF = "self"
"""In place of rows: text that the model writes itself."""

_CHARACTERS_PER_TOKEN = 8  # at most, in any ordinary text
_BATCH_TOKENS = 1024  # for each device
_IMAGE_TOKENS = 256  # what a row is taken to hold if it is no sequence
_TOKEN_FLOATS = 1024  # so many floats of a flat row are taken for a token


def calibration_shape(model: Decoder) -> tuple[int, int]:
    """Returns the number and the length of the rows that are made for a model. Wider layers need more tokens."""
    hidden = model.architecture.hidden
    length = min(512 if hidden <= 2048 else 2048, _context_length(model))
    tokens = min(max(16 * hidden, 1 << 14), 1 << 17)
    count = 8 * math.ceil(tokens / (8 * length))
    return min(count, 128), length


def host_rows(rows: Rows, model: Tree, shape: tuple[int, int] | None = None) -> Tree:
    """Returns `rows` as checked NumPy arrays. Of a text, it takes `shape`, or else the `calibration_shape`."""
    if isinstance(rows, str | os.PathLike):
        if not isinstance(model, Decoder):
            raise ConfigError(
                f"Only a model from sx.load_pretrained has a tokenizer for the text {os.fspath(rows)!r}. "
                "Pass an array of the model's inputs."
            )
        count, length = shape or calibration_shape(model)
        return _text_rows(Path(rows), model, count, length)
    arrays = jax.tree.map(_as_array, rows, is_leaf=lambda node: isinstance(node, list))
    shapes = [array.shape for array in jax.tree.leaves(arrays)]
    have_rows = all(len(shape) > 0 and 0 not in shape for shape in shapes)
    if not have_rows or len({shape[0] for shape in shapes}) != 1:
        raise ConfigError(
            "Expected the path of a text file, or arrays with the same number of rows along their first axis, "
            f"but found the shapes {reprlib.repr(shapes)}."
        )
    if isinstance(model, Decoder) and isinstance(arrays, np.ndarray):
        _check_tokens(arrays, model.architecture.vocab)
    arrays = jax.tree.map(lambda array: array.astype(jax.dtypes.canonicalize_dtype(array.dtype)), arrays)
    if distributed.process_count() > 1:
        checksums = [checksum(array.tobytes()) for array in jax.tree.leaves(arrays)]
        distributed.agree("".join(checksums), "the rows")
    return arrays


def decoder_rows(rows: Rows, model: Decoder) -> Rows:
    """Checks rows that are a built-in model's arguments, and returns them without the padding that they mark.

    They may be what a tokenizer of transformers returns. The other tokens are joined and cut into as many rows again.
    """
    if isinstance(rows, tuple) and len(rows) == 1:
        return rows[0]
    if not isinstance(rows, Mapping):
        return rows
    arrays = {"tokens" if name == "input_ids" else name: value for name, value in rows.items()}
    if arrays.keys() - {"positions", "segment_ids", "attention_mask"} != {"tokens"}:
        return arrays
    tokens, inputs = checked_rows(arrays.pop("tokens"), TokenInputs(**arrays), model.architecture.vocab)
    arrays = {"tokens": tokens, **{name: getattr(inputs, name) for name in arrays}}
    arrays = jax.tree.map(lambda array: np.broadcast_to(array, tokens.shape), arrays)
    if inputs.attention_mask is None:
        return arrays

    attended = arrays["attention_mask"] != 0
    count = len(tokens)
    length = attended.sum() // count
    if length == 0:
        raise ConfigError(
            f"attention_mask leaves {attended.sum()} tokens in {count} rows. Give 1 for a token and 0 for padding."
        )
    return jax.tree.map(lambda array: array[attended][: count * length].reshape(count, length), arrays)


def written_by(model: Decoder) -> np.ndarray:
    """Returns rows that `model` samples, each from a random first token so that they differ."""
    count, length = calibration_shape(model)
    firsts = np.random.default_rng(0).integers(model.architecture.vocab, size=count)
    has_tokenizer = "tokenizer.json" in getattr(model.origin, "files", ())
    start = _start_tokens(model) if has_tokenizer else []
    prompts = np.array([[*start, first] for first in firsts], np.int32)
    new_tokens = length - prompts.shape[1]
    sampled = generate(model, prompts, new_tokens, temperature=1.0, key=jax.random.key(0), stop_tokens=())
    return np.concatenate([prompts, sampled], axis=1)


def batches_of(rows: Tree, devices: Devices) -> list[Tree]:
    """Cuts `rows` into equal batches on the devices. Each batch is sharded over them if its size allows."""
    first = jax.tree.leaves(rows)[0]
    size = _batch_size(first, devices.count)

    def batch_at(start: int) -> Tree:
        return jax.tree.map(lambda array: devices.placed(array[start : start + size]), rows)

    return [batch_at(start) for start in range(0, len(first), size)]


def _batch_size(rows: np.ndarray, devices: int) -> int:
    """Returns the divisor of the number of rows that keeps the most devices busy, and of those the largest."""
    count = len(rows)
    most = max(1, _BATCH_TOKENS // _tokens_in_row(rows)) * devices
    sizes = [size for size in range(1, min(most, count) + 1) if count % size == 0]
    return max(sizes, key=lambda size: (math.gcd(size, devices), size))


def _tokens_in_row(rows: np.ndarray) -> int:
    """Returns about how many tokens' worth of activations each of the `rows` causes."""
    if rows.ndim == 2 and jnp.issubdtype(rows.dtype, jnp.floating):  # features or samples of sound
        return math.ceil(rows.shape[1] / _TOKEN_FLOATS)
    return rows.shape[1] if rows.ndim in (2, 3) else _IMAGE_TOKENS


def _as_array(rows: Tree) -> np.ndarray:
    try:
        array = np.asarray(rows)
    except ValueError as error:
        raise ConfigError(
            "The rows differ in length. Join them, and cut that into rows of one length."
        ) from error
    if array.dtype.kind in "OSU":
        raise ConfigError(
            f"Expected rows of numbers, but found {type(rows).__name__} of {array.dtype}. Tokenize text first, "
            "or pass the path of a text file."
        )
    return array


def _check_tokens(rows: np.ndarray, vocabulary: int) -> None:
    if rows.ndim != 2 or rows.dtype.kind not in "iu":
        raise ConfigError(f"Expected integer tokens [rows, time], but found {rows.dtype} {rows.shape}.")
    outside = rows[(rows < 0) | (rows >= vocabulary)]
    if outside.size:
        raise ConfigError(
            f"Token {outside[0]} is outside the vocabulary, 0 to {vocabulary - 1}. Use the model's tokenizer."
        )


def _text_rows(path: Path, model: Decoder, count: int, length: int) -> np.ndarray:
    """Returns up to `count` rows from all over the text. A text that fills no row is one shorter row."""
    length = min(length, _context_length(model))
    text = _excerpts(_read_text(path), count, _CHARACTERS_PER_TOKEN * length)
    start = _start_tokens(model)
    encoding = _tokenizer(model).encode(text, add_special_tokens=False)
    tokens = np.array(encoding.ids, np.int32)
    if len(tokens) < 2:
        raise ConfigError(f"{path} has {len(tokens)} token(s). Give a text of some thousand words.")
    width = min(length - len(start), len(tokens))
    count = min(count, len(tokens) // width)
    firsts = np.linspace(0, len(tokens) - width, count).astype(int)
    rows = np.array([[*start, *tokens[first : first + width]] for first in firsts], np.int32)
    _check_tokens(rows, model.architecture.vocab)
    return rows


def _read_text(path: Path) -> str:
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise ConfigError(f"{path} is not UTF-8 at byte {error.start}. Save it as UTF-8 text.") from error
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", error)
        raise ConfigError(
            f"{str(path)[:200]} cannot be read: {cause}. Give the path of a text file."
        ) from error
    if "\0" in text:
        raise ConfigError(f"{path} holds zero bytes, as UTF-16 and binary files do. Save it as UTF-8 text.")
    return text


def _excerpts(text: str, count: int, characters: int) -> str:
    """Returns `count` pieces from all over a long text, so that not all of it has to be tokenized."""
    if len(text) <= count * characters:
        return text
    starts = np.linspace(0, len(text) - characters, count).astype(int)
    return "\n".join(text[start : start + characters] for start in starts)


def _tokenizer(model: Decoder) -> Any:
    """Returns the model's tokenizer, whose type belongs to the optional `tokenizers` package."""
    source = getattr(model.origin, "checkpoint", None)
    name = "The model" if source is None else source.name
    return tokenizer_of(getattr(model.origin, "files", {}), name)


def _start_tokens(model: Decoder) -> list[int]:
    """Returns what the tokenizer puts before a text."""
    tokenizer = _tokenizer(model)
    marked = list(tokenizer.encode("a").ids)
    bare = list(tokenizer.encode("a", add_special_tokens=False).ids)
    return marked[: marked.index(bare[0])] if bare else []


def _context_length(model: Decoder) -> int:
    config = getattr(model.origin, "config", {})
    text_config = config.get("text_config") or config
    return text_config.get("max_position_embeddings") or 1 << 20
