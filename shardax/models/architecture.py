"""What a decoder computes, as plain values. A family's config reader returns an `Architecture`."""

import dataclasses
from collections.abc import Hashable
from typing import Any, NamedTuple, Protocol

from shardax.errors import ConfigError


class Part(Protocol):
    """The spec of a mixer or a feed-forward: a hashable value, such as a frozen dataclass."""

    @property
    def name(self) -> str:
        """The attribute of the layer that holds its module, and so the start of its parameters' paths."""

    def build(self, parts: Any) -> Any:
        """Returns its module, made from `Parts`. That maps `(x, context, state)` to `(y, state)`, or to a `Result`."""

    def state(self, room: Any) -> Any:
        """Returns what it keeps between the steps of generation, made from a `Room`, or None. It starts as zeros."""


class Norms(NamedTuple):
    """Where a layer's norms stand, by their names. One after a part acts before the residual sum."""

    before_mixer: str | None = "input_layernorm"
    after_mixer: str | None = None
    before_feed_forward: str | None = "post_attention_layernorm"
    after_feed_forward: str | None = None


class Branch(NamedTuple):
    """A part whose output is added to the residual stream, and the names of the norms around it."""

    part: Part
    before: str | None = None
    after: str | None = None


@dataclasses.dataclass(frozen=True)
class Layer:
    """A mixer and a feed-forward, each added to the residual stream.

    Attributes:
        norms: By default, one before each.
        extra: Further parts, which are added in turn and bring their own norms.
        scaled: Whether a stored constant, `layer_scalar`, multiplies the layer's whole output.
    """

    mixer: Part
    feed_forward: Part
    _: dataclasses.KW_ONLY
    norms: Norms = dataclasses.field(default_factory=Norms)
    extra: tuple[Part, ...] = ()
    scaled: bool = False

    def __post_init__(self) -> None:
        for part, *_ in self.branches:
            if not isinstance(part, Hashable) or not all(
                hasattr(part, n) for n in ("name", "build", "state")
            ):
                raise ConfigError(
                    "A part of a layer must be hashable, as a frozen dataclass is, and have a `name` and the "
                    f"methods `build` and `state`, but got {part!r}."
                )
        names = [name for part, *norms in self.branches for name in (part.name, *norms) if name]
        if len(set(names)) < len(names):
            raise ConfigError(f"The parts and norms of a layer need different names, but have {names}.")

    @property
    def branches(self) -> tuple[Branch, ...]:
        """In the order in which they run."""
        mixer = Branch(self.mixer, *self.norms[:2])
        feed_forward = Branch(self.feed_forward, *self.norms[2:])
        return mixer, feed_forward, *map(Branch, self.extra)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Architecture:
    """A whole decoder."""

    vocab: int
    hidden: int
    layers: tuple[Layer, ...]
    tied: bool = False  # whether the head is the embedding
    activation: str = "silu"
    norm_epsilon: float = 1e-6
    norm_offset: float = 0.0  # a norm's gain is this plus its stored weight
    embedding_scale: float = 1.0
    residual_scale: float = 1.0
    logit_divisor: float = 1.0
    logit_cap: float | None = None  # logits are `cap * tanh(logits / cap)`
    stem: Any = None  # as a part, but its module maps tokens and their embeddings to `context.inputs`
    unused: tuple[str, ...] = ()  # globs of keys, after the prefix, that are stored but take no part
    noise: tuple[str, ...] = ()  # the settings that ask for dropout or jitter in training
    init_deviation: float = 0.02  # of fresh random weights
    labels: tuple[str, ...] = ()  # with any, the head scores these instead of the next token
    pad_token: int | None = None  # what such a head passes over at the end of a row
