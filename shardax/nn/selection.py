"""Which weights of a tree a format, or a table of formats, applies to."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple, TypeAlias

from flax import nnx

from shardax.aliases import Tree
from shardax.errors import QuantizationError, ShardaxError
from shardax.layouts.globs import Globs, Value
from shardax.layouts.trees import Leaf, dotted
from shardax.nn.matrices import Matrix, matrices_of
from shardax.quant.formats import Format
from shardax.quant.mixed import Mixed

Formats: TypeAlias = Format | Mapping[str, Format | None]
MixedFormats: TypeAlias = Format | Mixed | Mapping[str, Format | Mixed | None]

ALL_LAYERS = "all-layers"
"""In place of a glob: the weight of every layer. It is what a format alone stands for."""


class Chosen(NamedTuple):
    """The format that a weight gets, and how it is read as a matrix."""

    format: Format
    matrix: Matrix


def chosen_formats(
    tree: Tree, leaves: Sequence[Leaf], formats: MixedFormats, problems: list[ShardaxError]
) -> list[Chosen | None]:
    """Returns the choice for each of the `leaves` of `tree`, or None to leave it as it is."""
    choices: list[Chosen | None] = []
    for match in matched(tree, leaves, formats, problems):
        if match is None:
            choices.append(None)
            continue
        format, matrix = match
        if isinstance(format, Mixed):
            raise QuantizationError(
                "Mixed chooses formats by their effect on the outputs, so it needs `calibration=`, which sx.quantize "
                "and sx.load_pretrained take."
            )
        choices.append(Chosen(format, matrix))
    return choices


def matched(
    tree: Tree, leaves: Sequence[Leaf], formats: MixedFormats, problems: list[ShardaxError]
) -> list[tuple[Format | Mixed, Matrix] | None]:
    """Returns what `formats` gives each of the `leaves` of `tree`, with its reading as a matrix.

    A glob matches the path of a matrix or of the module that holds it, and the first match wins.
    """
    table = Globs(_checked(formats, leaves))
    matrices = matrices_of(tree, leaves)
    names = {leaf.path: _names_of(leaf) for leaf in leaves if leaf.path in matrices}
    layers = [path for path, matrix in matrices.items() if matrix.of_layer]
    for_layers = table.globs.index(ALL_LAYERS) if ALL_LAYERS in table.globs else None
    left_dense = _left_dense(tree, None if for_layers is None else table.values[for_layers])
    picked = {glob: picked_by(glob, names) for glob in table.globs}
    if for_layers is not None:
        picked[ALL_LAYERS] = {path for path in layers if not left_dense.get([path])}
    for glob in table.globs:
        if not (layers if glob == ALL_LAYERS else picked[glob]):
            problems.append(_unmatched(glob, layers))
    problems += hidden_globs(table, picked)

    def choice(path: str) -> tuple[Format | Mixed, Matrix] | None:
        is_layer = matrices[path].of_layer and not left_dense.get([path])
        matches = [table.index(names[path]), for_layers if is_layer else None]
        first = min((index for index in matches if index is not None), default=None)
        format = None if first is None else table.values[first]
        return None if format is None else (format, matrices[path])

    return [choice(leaf.path) if leaf.path in matrices else None for leaf in leaves]


def picked_by(glob: str, names: Mapping[str, Sequence[str]]) -> set[str]:
    """Returns the weights that have a name which `glob` matches."""
    table = Globs({glob: True})
    return {weight for weight in names if table.get(names[weight])}


def hidden_globs(table: Globs[Value], picked: Mapping[str, set[str]]) -> list[QuantizationError]:
    """Returns an error for each glob that follows a wider one with another format, and so would never apply.

    `picked` has the weights that each glob matches.
    """
    errors = []
    entries = list(zip(table.globs, table.values, strict=True))
    for position, (glob, format) in enumerate(entries):
        if glob == ALL_LAYERS or not picked[glob]:
            continue
        for earlier, earlier_format in entries[:position]:
            if picked[glob] < picked[earlier] and format != earlier_format:
                errors.append(
                    QuantizationError(
                        f"{glob!r} has no effect, as the first glob that matches wins. Put it before {earlier!r}."
                    )
                )
                break
    return errors


def _left_dense(tree: Tree, format: Format | Mixed | None) -> Globs[bool]:
    """Returns the weights that the tree's models ask a format alone to leave dense, through `left_dense_by`."""
    if format is None:
        return Globs({})
    globs = []
    for keys, node in nnx.iter_graph(tree):
        if isinstance(node, nnx.Module) and hasattr(node, "left_dense_by"):
            formats = format.formats if isinstance(format, Mixed) else [format]
            globs += [dotted((*keys, glob)) for glob in node.left_dense_by(formats)]
    return Globs(dict.fromkeys(globs, True))


def _names_of(leaf: Leaf) -> tuple[str, ...]:
    return (*leaf.names, *(name.rpartition(".")[0] for name in leaf.names))


def _checked(formats: MixedFormats, leaves: Sequence[Leaf]) -> Mapping[str, Format | Mixed | None]:
    table = formats if isinstance(formats, Mapping) else {ALL_LAYERS: formats}
    for glob, format in table.items():
        if not isinstance(format, Format | Mixed) and (format is not None or formats is None):
            raise QuantizationError(
                f"The format for {glob!r} is {format!r}. Expected one such as sx.Affine(4, 64)."
            )
    for leaf in leaves:
        if leaf.variable is None and leaf.keys[-1:] == ("lora_a",):
            raise QuantizationError(
                f"{leaf.path} is an adapter. Quantize Linen's variables first, or merge it."
            )
    return table


def _unmatched(glob: str, layers: Sequence[str]) -> QuantizationError:
    known = f"such as {layers[-1]}" if layers else "of which the tree has none"
    return QuantizationError(
        f"{glob!r} matches no layer's weight, {known}. Name the weights as {{glob over dotted paths: format}}."
    )
