"""Which weights of a tree a format, or a table of formats, applies to."""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import jax.numpy as jnp
from flax import nnx

from shardax.errors import QuantizationError, ShardaxError, ShardaxWarning
from shardax.layouts.features import Features
from shardax.layouts.globs import Globs
from shardax.layouts.trees import Leaf
from shardax.nn.experts import Experts
from shardax.nn.general_kernels import general_kernels, owners_of
from shardax.quant.formats import Format, period

Formats: TypeAlias = Format | Mapping[str, Format | None]

ALL_LAYERS = "all-layers"
"""In place of a glob: every linear, embedding and expert layer, attention's included."""

_LAYERS = (nnx.Linear, nnx.Embed, Experts)
_WEIGHTS = ("kernel", "embedding")


class Chosen(NamedTuple):
    """How a weight is packed. With `features`, as one matrix in place of a kernel of more axes."""

    format: Format
    features: Features | None = None


def chosen_formats(
    tree: Any, leaves: Sequence[Leaf], formats: Formats, problems: list[ShardaxError]
) -> list[Chosen | None]:
    """The format for each of the `leaves` of `tree`, or None to leave it as it is.

    A format alone means every linear, embedding and expert weight. A glob matches a weight's path or its
    layer's, and can also pick a matrix that no known layer holds, but never a bias or a norm. Saved
    checkpoints depend on that, so attention is picked only by `ALL_LAYERS`, beside it, or by a glob of its own.
    """
    given = _checked(formats, leaves)
    owners = owners_of(tree)
    general = general_kernels(leaves, owners)
    usual: dict[str, tuple[str, ...]] = {}
    attention: dict[str, tuple[str, ...]] = {}
    for leaf in leaves:
        owner = owners.get(id(leaf.variable))
        names = (*leaf.names, *(name.rpartition(".")[0] for name in leaf.names if name.endswith(_WEIGHTS)))
        if _can_be_packed(leaf, owner, named=isinstance(formats, Mapping)):
            is_layer = leaf.path in general or _can_be_packed(leaf, owner, named=False)
            usual[leaf.path] = (*names, *[ALL_LAYERS] * is_layer)
        elif leaf.path in general and leaf.role == "parameter":
            attention[leaf.path] = (*names, ALL_LAYERS)

    for_attention = {}
    for glob, format in given.items():
        matches = Globs({glob: True}).get
        has_usual = any(matches(_without_keyword(names, glob)) for names in usual.values())
        if glob != "*" and (ALL_LAYERS in given or format is None or not has_usual):
            for_attention[glob] = format
        if not has_usual and not any(matches(_without_keyword(n, glob)) for n in attention.values()):
            problems.append(_unmatched(glob, usual | attention))
        elif glob == "*" and not has_usual:
            problems.append(QuantizationError(f"'*' leaves out attention. Pass {{{ALL_LAYERS!r}: format}}."))
    everything, own = _Table(given), _Table(for_attention)
    picked = {path: everything.get(names) for path, names in usual.items()}
    picked |= {path: own.get(names) for path, names in attention.items()}
    if dense := [p for p, names in attention.items() if everything.get(names) and not own.matches(names)]:
        warnings.warn(
            f"{len(dense)} kernels of attention or other LinearGeneral layers stay dense, such as {dense[0]}. To "
            f"pack them too, pass {{{ALL_LAYERS!r}: format}}; to say that they stay, map their glob to None.",
            ShardaxWarning,
            stacklevel=3,
        )

    # In Linen's variables such a kernel passes for a stack of matrices, and stays one wherever that works.
    stacks = [(leaf, f) for leaf in leaves if leaf.path in general and (f := picked.get(leaf.path))]
    as_matrices = ALL_LAYERS in given or any(
        leaf.path in attention or leaf.shape[-2] % (f.group_size or period(f.bits)) for leaf, f in stacks
    )
    return [
        Chosen(format, general.get(leaf.path) if as_matrices else None)
        if (format := picked.get(leaf.path))
        else None
        for leaf in leaves
    ]


class _Table:
    """Globs, of which only `ALL_LAYERS` itself matches that word among a weight's names."""

    def __init__(self, formats: Mapping[str, Format | None]) -> None:
        self._globs = Globs(formats)

    def matches(self, names: tuple[str, ...]) -> bool:
        return self._index(names) is not None

    def get(self, names: tuple[str, ...]) -> Format | None:
        index = self._index(names)
        return None if index is None else self._globs.values[index]

    def _index(self, names: tuple[str, ...]) -> int | None:
        found = [self._globs.index(_without_keyword(names, ""))]
        if ALL_LAYERS in names and ALL_LAYERS in self._globs.globs:
            found.append(self._globs.globs.index(ALL_LAYERS))
        return min((index for index in found if index is not None), default=None)


def _without_keyword(names: tuple[str, ...], glob: str) -> tuple[str, ...]:
    return names[:-1] if names[-1] == ALL_LAYERS != glob else names


def _checked(formats: Formats, leaves: Sequence[Leaf]) -> Mapping[str, Format | None]:
    given = formats if isinstance(formats, Mapping) else {"*": formats}
    for glob, format in given.items():
        if not isinstance(format, Format) and (format is not None or formats is None):
            raise QuantizationError(
                f"The format for {glob!r} is {format!r}. Expected one such as sx.Affine(4, 64)."
            )
    if adapted := next((leaf.path for leaf in leaves if leaf.path.endswith("kernel.lora_a")), None):
        raise QuantizationError(f"{adapted} is an adapter. Quantize Linen's variables first, or merge it.")
    return given


def _unmatched(glob: str, candidates: Mapping[str, tuple[str, ...]]) -> QuantizationError:
    layers = [path for path, names in candidates.items() if names[-1] == ALL_LAYERS]
    known = f"such as {layers[-1]}" if layers else "of which the tree has none"
    return QuantizationError(
        f"{glob!r} matches no linear, embedding or expert weight, {known}. "
        "Name the weights as {glob over dotted paths: format}."
    )


def _can_be_packed(leaf: Leaf, owner: nnx.Module | None, named: bool) -> bool:
    if leaf.role != "parameter" or len(leaf.shape) < 2 or not jnp.issubdtype(leaf.dtype, jnp.floating):
        return False
    is_weight = bool(leaf.keys) and leaf.keys[-1] in _WEIGHTS
    if isinstance(owner, _LAYERS):
        return is_weight
    if owner is None:
        return named or not leaf.keys or (is_weight and len(leaf.shape) <= 3)
    # Other layers of Flax's or ours, such as convolutions and adapters, cannot run a packed weight.
    bases = type(owner).__mro__
    return named and not any(base.__module__.startswith(("flax.nnx.nn.", "shardax.")) for base in bases)
