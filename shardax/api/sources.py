"""`open`, `plan` and `export`: the verbs that take any kind of source."""

import os
import re
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal

from shardax.errors import CheckpointError, ConfigError
from shardax.io.files.folder import INDEX, ORBAX_FILES, PathFolder, as_path
from shardax.io.formats.safetensors.reader import NamedFormat, holds_records, open_arrays, open_safetensors
from shardax.io.formats.safetensors.shard_files import SHARD_BYTES
from shardax.io.views.checkpoint import Checkpoint, overlay

if TYPE_CHECKING:
    from shardax.io.transfer.progress import Progress
    from shardax.layouts.kinds import Layouts
    from shardax.layouts.targets import AnyMesh
    from shardax.nn.selection import Formats
    from shardax.planning.plans import Plan
    from shardax.planning.rules import Rule

_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")

# The readers are imported where they are used, so that listing a safetensors file needs no JAX.


def open(
    source: Any,
    revision: str | None = None,
    format: NamedFormat = None,
    *,
    config: Mapping[str, Any] | None = None,
    over: Any = None,
) -> Checkpoint:
    """The checkpoint at `source`, from its headers alone.

        checkpoint = sx.open("HuggingFaceTB/SmolLM2-135M-Instruct")
        norm = checkpoint["model.norm.weight"].load()

    Args:
        source: A safetensors file or folder, local or remote; a name on the Hugging Face Hub; an Orbax
            checkpoint; a folder of rank records; or a dict or tree of arrays. `ShapeDtypeStruct`s
            in a dict can be planned from but not read.
        revision: For a Hub name, the branch, tag or commit.
        format: How the weights are quantized, if no config says so: an MLX format such as
            `Affine(4, 64)`, or the dict that a config's `quantization_config` would hold.
        config: Stands in for config.json.
        over: Another source, which gives every entry that `source` lacks.
    """
    checkpoint = _open(source, revision, format, config)
    return checkpoint if over is None else overlay(checkpoint, open(over))


def plan(
    like: Any,
    source: Any,
    rules: "Mapping[str, Rule | str] | None" = None,
    *,
    mesh: "AnyMesh | None" = None,
    layouts: "Layouts | None" = None,
    quantize: "Formats | None" = None,
    ignore: str | Sequence[str] = (),
    dtype: Any = None,
    cast: bool | Literal["stored"] = False,
) -> "Plan":
    """The exact plan that fills `like` from `source`. It reads headers only, and reports all problems at once.

        rules = {"layers.{i}.up.kernel": sx.key("model.layers.{i}.mlp.up_proj.weight").T}
        model = sx.plan(like, folder, rules, mesh=mesh, layouts=sx.Flat("fsdp")).load()

    Args:
        like: A tree with the logical shapes, real or abstract, or the function that builds it. From
            a function, only what keeps its initial value is ever computed, such as dropout's keys.
        source: A `Checkpoint`, or anything that `open` takes.
        rules: `{path pattern: rule}`. A path without a rule is its own key.
        mesh: The mesh, which may be abstract.
        layouts: One layout or `{glob: layout}`. With None, a leaf keeps the layout that `like` gives it.
        quantize: A format or `{glob: format}`. Each device's piece is quantized as it is read.
        ignore: Globs of the keys that no parameter takes.
        dtype: Casts every floating-point parameter to this, whatever `like` says.
        cast: What a stored dtype that differs from `like`'s means: False is an error, True casts to
            `like`'s, and "stored" keeps the stored one.
    """
    from shardax.planning.planner import make_plan

    return make_plan(
        like,
        open(source),
        rules,
        mesh=mesh,
        layouts=layouts,
        quantize=quantize,
        ignore=ignore,
        dtype=dtype,
        cast=cast,
    )


def export(
    source: Any,
    folder: str | os.PathLike[str],
    *,
    dtype: Any = None,
    quantize: "Formats | None" = None,
    files: Mapping[str, bytes | os.PathLike[str]] | None = None,
    shard_bytes: int = SHARD_BYTES,
    progress: "Progress" = None,
) -> None:
    """Writes any checkpoint as safetensors, one entry at a time, without a model or a device.

        sx.export("run/100", "weights")  # from Orbax
        sx.export({"head.weight": checkpoint["head.kernel"].T}, "renamed")

    Args:
        source: A `Checkpoint`, or anything that `open` takes, such as a dict of views.
        folder: As for `Plan.export`, like `files`, `shard_bytes` and `progress`.
        dtype: The dtype of dense floating-point tensors; by default each one's own.
        quantize: A format, or `{glob over keys: format}`, for `<module>.weight` matrices, which are
            `[..., out, in]`. The format None makes a weight dense.
    """
    from shardax.planning import exporter
    from shardax.planning.conversions import converted
    from shardax.planning.inverse import invert_entries

    checkpoint = open(source)
    inverse = invert_entries(checkpoint, converted(checkpoint, dtype, quantize), dtype)
    exporter.write(inverse, folder, files or {}, shard_bytes, progress)


def _open(
    source: Any, revision: str | None, format: NamedFormat, config: Mapping[str, Any] | None
) -> Checkpoint:
    if not isinstance(config, Mapping | None):
        raise ConfigError(f"`config` is the dict that a config.json holds, but got {config!r}.")
    if isinstance(source, Checkpoint):
        if (revision, format, config) != (None, None, None):
            raise CheckpointError(
                f"{source.name} is open already, so it takes no revision, format or config."
            )
        return source
    path = as_path(source) if isinstance(source, (str, os.PathLike)) else None
    if path is not None and not path.exists():
        if not isinstance(source, str) or not _HUB_NAME.fullmatch(source) or source.endswith(".safetensors"):
            raise CheckpointError(
                f"{path} does not exist. Give a file, a folder or a Hub name such as 'org/model'."
            )
        from shardax.io.files.hub import hub_folder

        return open_safetensors(hub_folder(source, revision), None, format, config)
    if revision is not None:
        raise CheckpointError(f"Only a Hub name has revisions, but {path or 'a dict of arrays'} is none.")
    if path is None:
        return open_arrays(source, format, config)
    if path.is_dir() and any((path / name).exists() for name in ORBAX_FILES):
        from shardax.io.formats.orbax.stored_arrays import open_orbax

        return _self_described(open_orbax(path), format, config)
    folder = PathFolder(path if path.is_dir() else path.parent)
    only = None if path.is_dir() or path.name == INDEX else path.name
    if holds_records(folder, only):
        from shardax.io.formats.records.rank_set import open_records

        return _self_described(open_records(path), format, config)
    return open_safetensors(folder, only, format, config)


def _self_described(
    checkpoint: Checkpoint, format: NamedFormat, config: Mapping[str, Any] | None
) -> Checkpoint:
    if format is not None:
        raise CheckpointError(f"{checkpoint.name} records its own formats, so it takes no `format`.")
    if config is not None:
        checkpoint.config = dict(config)
    return checkpoint
