"""What an export writes beside its weights, and what becomes of the files that are in its folder already.

A folder holds one model. If it holds the same model, or none, the files that the user has put there stay.
If it holds another, that model's side files go with its weights.
"""

import contextlib
import dataclasses
import fnmatch
import json
import os
import posixpath
from collections.abc import Collection, Mapping
from pathlib import Path

from shardax.aliases import Parsed
from shardax.errors import CheckpointError, ConfigError, ExportError, ShardaxError
from shardax.io.files.file import checksum
from shardax.io.files.folder import Folder, is_inside
from shardax.io.files.json_text import parse_json
from shardax.io.files.switch import PREFIX
from shardax.io.formats import orbax, side_files
from shardax.io.formats.detect import open_folder
from shardax.io.formats.safetensors.shard_files import weights_in
from shardax.io.formats.side_files import ADAPTER_CONFIG
from shardax.io.formats.weight_names import ADAPTER, MLX_ADAPTER, WeightNames, holds_base_model, names_of
from shardax.io.schemes.registry import SETTINGS_FILES, settings_in, with_settings
from shardax.io.views.view import Tensor, View
from shardax.planning.inverse import Inverse
from shardax.planning.stored_forms import with_dtype

Files = Mapping[str, bytes | os.PathLike[str]]

_CONFIG = "config.json"
# The index's metadata has the checksums of the source's side files, and of the others that were written.
_SOURCE_CHECKSUMS = "shardax.side_files"
_OTHER_CHECKSUMS = "shardax.other_files"


@dataclasses.dataclass(frozen=True)
class SmallFiles:
    """The `files` to write beside the weights, the `stale` ones to delete, and the index's `metadata` on them."""

    files: dict[str, bytes]
    stale: set[str]
    metadata: dict[str, dict[str, str]]


def files_beside(inverse: Inverse, folder: Folder, files: Files | None, names: WeightNames) -> SmallFiles:
    """Decides on the small files of an export into `folder`. `files` are those that the user adds."""
    added = _read_user_files(files, folder, names)
    source_files = side_files.of(inverse.source)
    # These say what the weights mean, so like the config they go with them or not at all.
    for name in source_files.keys() & {ADAPTER_CONFIG, *SETTINGS_FILES}:
        content = source_files.pop(name)
        if name in _valid_settings_files(inverse, names):
            added.setdefault(name, content)
    checksums = {name: checksum(content) for name, content in source_files.items()}

    config = inverse.config
    stale = set() if names.stem == ADAPTER else set(filter(folder.has, SETTINGS_FILES))
    if _holds_another_model(folder, inverse, checksums, added, names):
        stale |= _older_models_files(folder, inverse, source_files | added, added.keys(), names)
    else:
        source_files = _without_users_own(source_files, folder, added.keys())
        if inverse.source.config is None and names.stem != ADAPTER:
            config = _folders_config(inverse, folder)
    if config is not None:
        added.setdefault(_CONFIG, (json.dumps(config, indent=2) + "\n").encode())
    others = {name: checksum(content) for name, content in added.items()}
    return SmallFiles(source_files | added, stale, {_SOURCE_CHECKSUMS: checksums, _OTHER_CHECKSUMS: others})


def replaced_weights(inverse: Inverse, folder: Folder, names: WeightNames) -> set[str]:
    """Lists the weight files that the export makes obsolete. Raises if it would lose a tensor or leave a stale one."""
    if orbax.matches(folder):
        raise ExportError(
            f"{folder.name} holds an Orbax checkpoint, which would be opened in place of the export. "
            "Choose another folder."
        )
    others = [name for name in folder.names() if _is_other_weights(name, names)]
    if others and not _converts_in_place(inverse, folder):
        raise ExportError(
            f"{folder.name} also holds {', '.join(others)}. Readers would take those older weights in place of "
            f"the new {names.single}, or on top of it. Delete them, or choose another folder."
        )
    replaced = weights_in(folder, names)
    for key in inverse.omitted:
        if any(_name_in(folder, tensor) in replaced for tensor in inverse.source[key].tensors):
            raise ExportError(
                f"Exporting into {folder.name} would delete tensors of the source that the export leaves out, "
                f"such as {key!r}. Choose another folder."
            )
    return replaced


def _read_user_files(files: Files | None, folder: Folder, names: WeightNames) -> dict[str, bytes]:
    """Returns the content of the user's `files`, by their normalized names."""
    files = {} if files is None else files
    kinds = bytes | str | os.PathLike
    if not isinstance(files, Mapping) or not all(isinstance(content, kinds) for content in files.values()):
        raise ConfigError(
            "`files` is a dict from file names to their bytes, or to the paths to copy them from."
        )
    taken = {".", names.index, names.single, *weights_in(folder, names)}
    added = {}
    for name, content in files.items():
        normal = posixpath.normpath(name) if isinstance(name, str) and is_inside(name) else None
        if normal is None or normal.startswith(PREFIX) or normal in taken:
            raise ExportError(f"{name!r} cannot be written beside the weights. Give it a name of its own.")
        try:
            added[normal] = content if isinstance(content, bytes) else Path(content).read_bytes()
        except OSError as error:
            raise ExportError(f"{error.filename} cannot be copied to {name!r}: {error.strerror}.") from error
    return added


def _valid_settings_files(inverse: Inverse, names: WeightNames) -> Collection[str]:
    """Lists the source's files of settings that still describe the weights."""
    if names.stem == ADAPTER:
        return (ADAPTER_CONFIG,)
    packed = [(key, view) for key, view in inverse.stored.items() if view.format is not None]
    is_unchanged = all(inverse.source.get(key) is view for key, view in packed)
    return SETTINGS_FILES if packed and is_unchanged else ()


def _holds_another_model(
    folder: Folder,
    inverse: Inverse,
    checksums: Mapping[str, str],
    added: Mapping[str, bytes],
    names: WeightNames,
) -> bool:
    """Tells whether the weights in `folder` are of another model, and not an earlier state of this one."""
    old_weights = weights_in(folder, names)
    if not old_weights or _holds_source(folder, inverse):
        return False
    if names.stem == ADAPTER:  # side files beside a base model are that model's
        old_base = _json_in(folder, ADAPTER_CONFIG).get("base_model_name_or_path")
        new_base = parse_json(added.get(ADAPTER_CONFIG, b"{}"), ADAPTER_CONFIG).get("base_model_name_or_path")
        return not holds_base_model(folder.names()) and old_base != new_base
    if inverse.source.config is None and not checksums:  # bare tensors show their model only by their shapes
        try:
            old = open_folder(folder, None, None, None, names.variant)
        except ShardaxError:
            return False
        return _shapes(old) != _shapes(inverse.stored)
    recorded = _recorded_checksums(folder, names)
    if recorded is None or recorded[_SOURCE_CHECKSUMS] != checksums:
        return True
    if inverse.source.config is None:
        return False
    return _model_in(_json_in(folder, _CONFIG)) != _model_in(inverse.config)


def _older_models_files(
    folder: Folder, inverse: Inverse, new: Mapping[str, bytes], added: Collection[str], names: WeightNames
) -> set[str]:
    """Lists the side files of the model in `folder`. Raises if one may be the user's own work."""
    present = side_files.read_by_name(folder)
    has_config = inverse.source.config is not None or names.stem == ADAPTER
    if not has_config and folder.has(_CONFIG):
        present.add(_CONFIG)
    recorded = _recorded_checksums(folder, names)
    if recorded is None and names.stem != ADAPTER and (has_config or new):
        return present  # another tool wrote that model, and a whole one takes its place
    written = {} if recorded is None else recorded[_SOURCE_CHECKSUMS] | recorded[_OTHER_CHECKSUMS]
    ours = {name for name in written if folder.has(name) and checksum(folder.read(name)) == written[name]}
    foreign = sorted(present.difference(ours, added))
    users_own = [name for name in foreign if folder.read(name) != new.get(name)]
    if users_own:
        raise ExportError(
            f"{folder.name} holds another model with {', '.join(users_own)}, which shardax did not write and which "
            "would not fit the new weights. Delete them or choose another folder. To keep one, pass it in `files=`."
        )
    return ours


def _without_users_own(
    files: Mapping[str, bytes], folder: Folder, added: Collection[str]
) -> dict[str, bytes]:
    """Leaves out the `files` that would replace what the user has put into the folder, or contradict it."""
    present = side_files.read_by_name(folder) | set(filter(folder.has, files))
    users_own = {name for name in present.difference(added) if folder.read(name) != files.get(name)}
    # A tokenizer is a set of files, which must not be mixed with those of another.
    if any(map(side_files.is_of_tokenizer, users_own)):
        users_own.update(filter(side_files.is_of_tokenizer, files))
    return {name: content for name, content in files.items() if name not in users_own}


def _folders_config(inverse: Inverse, folder: Folder) -> dict[str, Parsed] | None:
    """Returns the folder's config with the export's quantization settings, or None if it has those already."""
    old = _json_in(folder, _CONFIG)
    if not old:
        return inverse.config
    new = with_settings(old, settings_in(inverse.config))
    return None if new == old else new


def _recorded_checksums(folder: Folder, names: WeightNames) -> dict[str, dict[str, str]] | None:
    """Returns the checksums of the files that an earlier export wrote, or None if another tool wrote the folder."""
    metadata = _json_in(folder, names.index).get("metadata")
    if not isinstance(metadata, dict) or _SOURCE_CHECKSUMS not in metadata:
        return None
    recorded = {key: metadata.get(key, {}) for key in (_SOURCE_CHECKSUMS, _OTHER_CHECKSUMS)}
    is_valid = all(isinstance(found, dict) and all(map(is_inside, found)) for found in recorded.values())
    return recorded if is_valid else None


def _json_in(folder: Folder, name: str) -> dict[str, Parsed]:
    """Returns the object in a file of `folder`, or an empty one if the file is missing or damaged."""
    with contextlib.suppress(CheckpointError):
        return folder.json(name) if folder.has(name) else {}
    return {}


def _model_in(config: Mapping[str, Parsed] | None) -> dict[str, Parsed]:
    """Returns the config without what only says how the weights are stored."""
    return with_dtype(with_settings(config or {}, None), "float32")


def _shapes(views: Mapping[str, View]) -> dict[str, tuple[int, ...]]:
    return {key: view.shape for key, view in views.items()}


def _is_other_weights(name: str, names: WeightNames) -> bool:
    """Tells whether a reader might take the file `name` for the weights, though the export does not replace it."""
    found = names_of(name)
    if names.covers(name):
        return False
    if names.stem == ADAPTER:  # it may lie beside its base
        return name == MLX_ADAPTER or (found is not None and found.stem == ADAPTER)
    return found is not None or fnmatch.fnmatchcase(name, "consolidated*.safetensors")  # Mistral's, for vLLM


def _converts_in_place(inverse: Inverse, folder: Folder) -> bool:
    """Tells whether the export only copies the folder's own weights, so that its other files stay true."""
    is_copy = all(isinstance(outgoing.array, View) for outgoing in inverse.outgoing)
    has_same_settings = settings_in(inverse.config) == settings_in(inverse.source.config)
    is_from_files = inverse.source._entry is not None
    return is_copy and has_same_settings and is_from_files and _holds_source(folder, inverse)


def _holds_source(folder: Folder, inverse: Inverse) -> bool:
    """Tells whether the source's files lie in `folder`, unchanged."""
    tensors = (tensor for view in inverse.source.values() for tensor in view.tensors)
    tensor = next((tensor for tensor in tensors if tensor.source is not None), None)
    if tensor is None or tensor.source is None or _name_in(folder, tensor) is None:
        return False
    try:
        tensor.source.check_unchanged()
    except CheckpointError:
        return False
    return True


def _name_in(folder: Folder, tensor: Tensor) -> str | None:
    """Returns the name of the tensor's file, if that lies in `folder`."""
    directory, name = posixpath.split(tensor.file or "")
    return name if directory and folder.name in (directory, os.path.realpath(directory)) else None
