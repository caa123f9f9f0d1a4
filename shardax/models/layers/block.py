"""One layer of the decoder: norm, mix, add; norm, feed forward, add."""

import dataclasses
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx

from shardax.aliases import Tree
from shardax.layouts.composite import Buffer
from shardax.models.architecture import Layer, Part
from shardax.models.layers.context import Context, Load, Result
from shardax.models.layers.parts import Parts

LayerState = tuple[Tree, ...]
"""The state of each part."""


class Stream(NamedTuple):
    """What passes from layer to layer."""

    hidden: jax.Array  # [batch, time, hidden]
    shared: dict[str, Tree]  # what parts hand to later ones, such as keys that are lent


class Block(nnx.Module):
    """The layer that a `Layer` describes. Its parts have the names that they have in transformers."""

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any: ...

    def __init__(self, spec: Layer, parts: Parts) -> None:
        self.spec = spec
        self.residual_scale = parts.architecture.residual_scale
        for branch in spec.branches:
            setattr(self, branch.part.name, branch.part.build(parts))
            for name in (branch.before, branch.after):
                if name:
                    setattr(self, name, parts.norm(parts.architecture.hidden))
        if spec.scaled:
            self.layer_scalar = Buffer(jnp.ones(1, parts.dtype), axes=(None,))

    def __call__(
        self, stream: Stream, context: Context, states: LayerState | None = None
    ) -> tuple[Stream, LayerState, list[Load]]:
        """Returns the new stream, each part's new state, and the load of each router."""
        spec = self.spec
        norms = spec.norms
        mixer_state, feed_forward_state, *extra_states = states or [None] * len(spec.branches)

        normed = self._norm(norms.before_mixer, stream.hidden)
        mixed = self._run(spec.mixer, normed, stream, context, mixer_state)
        stream = self._add(stream, mixed, norms.after_mixer)

        normed = self._norm(norms.before_feed_forward, stream.hidden)
        fed = self._run(spec.feed_forward, normed, stream, context, feed_forward_state)
        stream = self._add(stream, fed, norms.after_feed_forward)

        results = [mixed, fed]
        for part, state in zip(spec.extra, extra_states, strict=True):
            result = self._run(part, stream.hidden, stream, context, state)
            stream = self._add(stream, result, None)
            results.append(result)
        if spec.scaled:
            scaled = stream.hidden * self.layer_scalar[...][0]
            stream = stream._replace(hidden=scaled.astype(stream.hidden.dtype))

        new_states = tuple(result.state for result in results)
        loads = [result.load for result in results if result.load is not None]
        return stream, new_states, loads

    def _norm(self, name: str | None, x: jax.Array) -> jax.Array:
        return x if name is None else getattr(self, name)(x)

    def _run(self, part: Part, x: jax.Array, stream: Stream, context: Context, state: Tree) -> Result:
        """Calls a part's module, which sees what earlier parts have shared."""
        module = getattr(self, part.name)
        context = dataclasses.replace(context, shared=stream.shared)
        return Result(*module(x, context, state))

    def _add(self, stream: Stream, result: Result, norm: str | None) -> Stream:
        """Adds a part's output to the residual stream, after the norm of that name if there is one."""
        update = self.residual_scale * self._norm(norm, result.output)
        hidden = stream.hidden + update.astype(stream.hidden.dtype)
        return Stream(hidden, {**stream.shared, **(result.shared or {})})
