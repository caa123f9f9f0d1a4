"""What a decoder computes, as plain values. A family's config reader returns an `Architecture`."""

import dataclasses
from collections.abc import Hashable
from typing import Any, NamedTuple, Protocol

from flax import nnx

from shardax.aliases import Tree
from shardax.errors import ConfigError


class Part(Protocol):
    """The spec of a mixer or a feed-forward: a hashable value, such as a frozen dataclass."""

    @property
    def name(self) -> str:
        """The attribute of the layer that holds its module, and so the start of its parameters' paths."""

    def build(self, parts: Any) -> nnx.Module:
        """Returns its module, made with a `Parts`. That maps `(x, context, state)` to `(y, state)` or a `Result`."""

    def state(self, space: Any) -> Tree:
        """Returns what it keeps during generation, reserved from a `CacheSpace`, or None. It starts as zeros."""


class Stem(Protocol):
    """The spec of a module that runs once before the layers, and computes `context.inputs` for them."""

    @property
    def name(self) -> str:
        """The attribute of the decoder that holds its module."""

    def build(self, parts: Any) -> nnx.Module:
        """Returns its module, made with a `Parts`. That takes the tokens and their embeddings."""


class Norms(NamedTuple):
    """The names of a layer's four norms, with None where it has none. A norm after a part precedes the residual sum.

    Attributes:
        before_mixer: The norm of the mixer's input, by default "input_layernorm".
        after_mixer: The norm of the mixer's output, by default None.
        before_feed_forward: The norm of the feed-forward's input, by default "post_attention_layernorm".
        after_feed_forward: The norm of the feed-forward's output, by default None.
    """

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
        norms: Where its norms stand. By default there is one before each of the two parts.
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
        names = []
        for branch in self.branches:
            part = branch.part
            has_methods = all(hasattr(part, name) for name in ("name", "build", "state"))
            if not isinstance(part, Hashable) or not has_methods:
                raise ConfigError(
                    "A part of a layer must be hashable, as a frozen dataclass is, and have a `name` and the "
                    f"methods `build` and `state`, but got {part!r}."
                )
            names += [name for name in (part.name, branch.before, branch.after) if name]
        if len(set(names)) < len(names):
            raise ConfigError(f"The parts and norms of a layer need different names, but have {names}.")

    @property
    def branches(self) -> tuple[Branch, ...]:
        """Its parts and their norms, in the order in which they run."""
        norms = self.norms
        mixer = Branch(self.mixer, norms.before_mixer, norms.after_mixer)
        feed_forward = Branch(self.feed_forward, norms.before_feed_forward, norms.after_feed_forward)
        return mixer, feed_forward, *map(Branch, self.extra)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Architecture:
    """The sizes, layers and constants of a whole decoder.

    Attributes:
        vocab: The number of tokens.
        hidden: The width of the residual stream.
        layers: Each layer's parts, in order.
        tied: Whether the head is the embedding.
        activation: The feed-forwards' activation, by its name in transformers.
        norm_epsilon: What every RMS norm adds to its mean square.
        norm_offset: A norm's gain is this plus its stored weight.
        embedding_scale: Multiplies the embeddings.
        residual_scale: Multiplies each part's output before it is added to the stream.
        logit_divisor: Divides the logits.
        logit_cap: If it is set, the logits become `cap * tanh(logits / cap)`.
        stem: Runs once before the layers, and computes `context.inputs` from the tokens and their embeddings.
        unused: Globs of the keys, after the prefix, that are stored but take no part.
        noise: The config's settings that ask for dropout or jitter in training.
        init_deviation: The standard deviation of fresh random weights.
        labels: If there are any, the head scores these in place of the next token.
        pad_token: The id that such a head skips at the end of a row.
    """

    vocab: int
    hidden: int
    layers: tuple[Layer, ...]
    tied: bool = False
    activation: str = "silu"
    norm_epsilon: float = 1e-6
    norm_offset: float = 0.0
    embedding_scale: float = 1.0
    residual_scale: float = 1.0
    logit_divisor: float = 1.0
    logit_cap: float | None = None
    stem: Stem | None = None
    unused: tuple[str, ...] = ()
    noise: tuple[str, ...] = ()
    init_deviation: float = 0.02
    labels: tuple[str, ...] = ()
    pad_token: int | None = None
