"""Rotary positions: their frequencies from a config, and the rotation itself."""

import dataclasses
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from shardax.aliases import Parsed
from shardax.errors import ConfigError
from shardax.io.views.view import View
from shardax.models.settings import Settings, read_in_two_ways

TRAINED_LENGTH = "original_max_position_embeddings"


@dataclasses.dataclass(frozen=True, repr=False)
class Rotary:
    """Rotates features `i` and `i + n` of a head by `frequencies[i]` radians a position, for `n` frequencies.

    A sequence of more than `long_after` tokens uses `long_frequencies` at every position.
    `interleaved` pairs features `2i` and `2i + 1` instead, and returns them in the usual order.
    `theta` is the base from which the frequencies were made, which a GGUF file states.
    """

    frequencies: tuple[float, ...]
    amplitude: float = 1.0
    long_frequencies: tuple[float, ...] = ()
    long_after: int | None = None
    interleaved: bool = False
    theta: float = dataclasses.field(default=10000.0, compare=False)

    def __repr__(self) -> str:
        return f"Rotary({len(self.frequencies)} frequencies, amplitude={self.amplitude:.4g})"

    def rotate(self, x: jax.Array, positions: jax.Array, lengths: jax.Array) -> jax.Array:
        """Rotates `x` `[batch, time, heads, dim]` by each token's position, given the length of its sequence."""
        frequencies = jnp.asarray(self.frequencies, jnp.float32)[None, None]
        if self.long_after is not None:
            long = jnp.asarray(self.long_frequencies, jnp.float32)[None, None]
            frequencies = jnp.where(lengths[..., None] > self.long_after, long, frequencies)
        angles = (positions[..., None].astype(jnp.float32) * frequencies)[:, :, None]
        cos = jnp.cos(angles) * self.amplitude
        sin = jnp.sin(angles) * self.amplitude
        pairs = len(self.frequencies)
        first, second, rest = jnp.split(x.astype(jnp.float32), [pairs, 2 * pairs], axis=-1)
        if self.interleaved:
            first = x[..., 0 : 2 * pairs : 2].astype(jnp.float32)
            second = x[..., 1 : 2 * pairs : 2].astype(jnp.float32)
        rotated = [first * cos - second * sin, second * cos + first * sin, rest]
        return jnp.concatenate(rotated, axis=-1).astype(x.dtype)


@dataclasses.dataclass(frozen=True)
class QueryGain:
    """Multiplies a query by `1 + strength * log(1 + position // period)`, which keeps long attention sharp."""

    strength: float
    period: int

    def __call__(self, queries: jax.Array, positions: jax.Array) -> jax.Array:
        gain = 1 + self.strength * jnp.log1p((positions // self.period).astype(jnp.float32))
        return (queries * gain[..., None, None]).astype(queries.dtype)


def in_halves(view: View, heads: int) -> View:
    """Reorders a projection's outputs, so that the features of a rotary pair lie half a head apart, not adjacent."""
    if not view.size or not view.ndim or view.shape[0] % (2 * heads):
        return view  # the plan names its shape
    pairs = view.reshape(heads, -1, 2, *view.shape[1:])
    return pairs.transpose(0, 2, 1, *range(3, pairs.ndim)).reshape(view.shape)


def read_rotary(
    settings: Settings, head_dim: int, *, theta: float = 10000.0, fraction: float | None = None
) -> Rotary:
    """Returns the rotary positions of a config, in its older or its newer spelling.

    `theta` and `fraction`, the share of a head that is rotated, are the family's defaults. A family whose
    `fraction` is None always rotates whole heads.
    """
    rope = rope_settings(settings)
    kind = rope.choice("rope_type", tuple(_SCALINGS), "default")
    share = 1.0 if kind == "proportional" else rope.number("partial_rotary_factor", fraction or 1.0)
    width = int(head_dim * share)
    if share > 1 or width % 2 or not width or (fraction is None and share != 1):
        advice = (
            "This family turns all of an even number." if fraction is None else "It needs an even number."
        )
        raise ConfigError(
            f"partial_rotary_factor is {share}, which turns {width} of a head's {head_dim} features. "
            + advice
        )
    theta = rope.number("rope_theta", theta)
    if theta <= 1:
        raise ConfigError(f"rope_theta in {rope.where} must be above 1, but is {theta}.")
    frequencies = theta ** (-np.arange(0, width, 2) / width)
    rotary = _SCALINGS[kind](rope, frequencies, theta)
    # Text has the same position on each of the multimodal axes, so their sections change nothing.
    rope.skip("mrope_section", "mrope_interleaved", "max_position_embeddings", TRAINED_LENGTH)
    if unread := rope.unread():
        raise ConfigError(f"{', '.join(unread)} in {rope.where} is not implemented for rope type {kind!r}.")
    return dataclasses.replace(rotary, theta=float(theta))


def rope_settings(settings: Settings) -> Settings:
    """Returns the rope settings from all the places where they may stand, which must agree."""
    outer = {name: settings.values.get(name) for name in ("rope_theta", "partial_rotary_factor")}
    merged: dict[str, Parsed] = {}
    for place in (outer, settings.section("rope_scaling"), settings.section("rope_parameters")):
        for name, value in place.items():
            name = "rope_type" if name == "type" else name
            if value is not None and merged.setdefault(name, value) != value:
                raise ConfigError(
                    f"{settings.where} gives {name} twice, as {merged[name]!r} and as {value!r}. Keep one."
                )
    longest = merged.setdefault("max_position_embeddings", settings.count("max_position_embeddings", None))
    # As in transformers, the trained length at the top level wins over the one among the rope settings.
    merged[TRAINED_LENGTH] = settings.count(TRAINED_LENGTH, merged.get(TRAINED_LENGTH, longest))
    return Settings(merged, f"the rope settings of {settings.where}")


def rope_of_layer_type(settings: Settings, kind: str, sliding_theta: str = "rope_theta") -> Settings:
    """Returns the settings for `read_rotary`, where sliding layers have their own.

    Older configs give only those of full layers, and `sliding_theta` for the others.
    """
    table = settings.section("rope_parameters")
    values = dict(settings.values)
    is_by_type = any(isinstance(entry, dict) for entry in table.values())
    if is_by_type:
        by_type = Settings(table, f"rope_parameters of {settings.where}")
        own = by_type.section(kind)
    else:
        own = table
    if kind == "sliding_attention":
        theta = (table | values).get(sliding_theta)
        own = own if is_by_type else {}
        values |= {"rope_scaling": None, "rope_theta": None if "rope_theta" in own else theta}
    scaling = Settings(values, settings.where).section("rope_scaling")
    if table and not is_by_type:
        raise read_in_two_ways(
            settings,
            "one rope_parameters for all layer types",
            written="full layers follow it",
            transformers="takes the family's defaults",
            advice="Give it under full_attention and sliding_attention for the first, or remove it for the second",
        )
    if not (scaling | own).get("truncate", True):
        raise read_in_two_ways(
            settings,
            "truncate set to false in its rope settings",
            written="YaRN's ramp ends between two frequencies",
            transformers="rounds the ends of the ramp",
            advice="Remove it to compute as transformers does",
        )
    if scaling.get("type", "default") != "default" and "rope_type" not in scaling | own:
        raise read_in_two_ways(
            settings,
            "type in rope_scaling",
            written="positions are scaled",
            transformers="scales none",
            advice="Rename it to rope_type for the first, or remove rope_scaling for the second",
        )
    # As in transformers, a trained length at the top level does not reach the rope of a layer type.
    return Settings(values | {"rope_parameters": own, TRAINED_LENGTH: None}, settings.where)


def llama3_scaling(factor: float) -> dict[str, Parsed]:
    """Returns the `rope_scaling` of Llama 3.1 and its successors, which differ only in their `factor`."""
    return {
        "rope_type": "llama3",
        "factor": factor,
        "low_freq_factor": 1.0,
        "high_freq_factor": 4.0,
        TRAINED_LENGTH: 8192,
    }


def _floats(values: np.ndarray) -> tuple[float, ...]:
    return tuple(values.tolist())


def _unscaled(rope: Settings, frequencies: np.ndarray, theta: float) -> Rotary:
    return Rotary(_floats(frequencies))


def _linear(rope: Settings, frequencies: np.ndarray, theta: float) -> Rotary:
    return Rotary(_floats(frequencies / rope.number("factor")))


def _proportional(rope: Settings, frequencies: np.ndarray, theta: float) -> Rotary:
    """Returns frequencies for a whole head, of which all but the fastest are zero."""
    share = rope.number("partial_rotary_factor", 1)
    if share > 1:
        raise ConfigError(f"partial_rotary_factor in {rope.where} must be at most 1, but is {share}.")
    turns = np.arange(len(frequencies)) < int(share * len(frequencies))
    return Rotary(_floats(frequencies * turns / rope.number("factor", 1)))


def _slowed(frequencies: np.ndarray, factor: float, share: np.ndarray) -> tuple[float, ...]:
    """Returns each frequency moved by its `share`, clipped to [0, 1], of the way to `factor` times slower."""
    return _floats(frequencies * (1 + np.clip(share, 0, 1) * (1 / factor - 1)))


def _llama3(rope: Settings, frequencies: np.ndarray, theta: float) -> Rotary:
    low = rope.number("low_freq_factor")
    high = rope.number("high_freq_factor")
    turns = frequencies * rope.count(TRAINED_LENGTH) / (2 * math.pi)
    share = (high - turns) / (high - low) if high > low else np.where(turns < low, 1.0, 0.0)
    return Rotary(_slowed(frequencies, rope.number("factor"), share))


def _length_factor(rope: Settings) -> float:
    return rope.number("factor", None) or rope.count("max_position_embeddings") / rope.count(TRAINED_LENGTH)


def _yarn(rope: Settings, frequencies: np.ndarray, theta: float) -> Rotary:
    factor = _length_factor(rope)
    pairs = len(frequencies)

    def pair_index(turns: float) -> float:
        """Returns the index of the pair that makes this many turns over the trained length."""
        return pairs * math.log(rope.count(TRAINED_LENGTH) / (2 * math.pi * turns), theta)

    def gain(strength: float) -> float:
        return 1 + 0.1 * strength * math.log(max(factor, 1))

    first = pair_index(rope.number("beta_fast", 32))
    last = pair_index(rope.number("beta_slow", 1))
    if rope.flag("truncate", True):
        first = math.floor(first)
        last = math.ceil(last)
    first = max(first, 0)
    last = min(last, 2 * pairs - 1)
    mscale = rope.number("mscale", None)
    mscale_all_dim = rope.number("mscale_all_dim", None)
    amplitude = gain(mscale) / gain(mscale_all_dim) if mscale and mscale_all_dim else gain(1)
    # vLLM and SGLang multiply by `attn_factor`, as its authors meant. transformers ignores it.
    amplitude *= rope.number("attn_factor", 1)
    amplitude = rope.number("attention_factor", amplitude)
    ramp = (np.arange(pairs) - first) / (last - first or 1e-3)
    return Rotary(_slowed(frequencies, factor, ramp), amplitude)


def _longrope(rope: Settings, frequencies: np.ndarray, theta: float) -> Rotary:
    trained = rope.count(TRAINED_LENGTH)
    default_amplitude = math.sqrt(1 + math.log(max(_length_factor(rope), 1), trained))
    amplitude = rope.number("attention_factor", default_amplitude)
    short = rope.numbers("short_factor", len(frequencies))
    long = rope.numbers("long_factor", len(frequencies))
    return Rotary(_floats(frequencies / short), amplitude, _floats(frequencies / long), trained)


_SCALINGS: dict[str, Callable[[Settings, np.ndarray, float], Rotary]] = {
    "default": _unscaled,
    "linear": _linear,
    "llama3": _llama3,
    "proportional": _proportional,
    "yarn": _yarn,
    "longrope": _longrope,
    "su": _longrope,
}
