"""The tensors of one safetensors file, of those that an index names, or of all in a folder."""

import posixpath

from shardax.io.files.disk import LocalFolder
from shardax.io.files.folder import Folder
from shardax.io.files.json_text import parse_json
from shardax.io.formats import indexes
from shardax.io.formats.safetensors.header import SCALARS_KEY, read_header
from shardax.io.formats.weight_names import OLD_DRAFTS, WeightNames
from shardax.io.views.checkpoint import Entries, Extras
from shardax.io.views.view import View

INDEX = WeightNames().index
SINGLE = WeightNames().single


def matches(folder: Folder, only: str | None) -> bool:
    """Accepts any single file, so that the error of reading it can name its fault."""
    return only is not None


def read(folder: Folder, only: str | None) -> dict[str, View]:
    """Returns the tensors of `only` one file or index, or else of every file."""

    def of_file(name: str) -> dict[str, View]:
        views, metadata = read_header(folder.file(name), folder.meter)
        if SCALARS_KEY not in metadata:
            return views
        scalars = parse_json(str(metadata[SCALARS_KEY]).encode(), f"{SCALARS_KEY} in {folder.name}/{name}")
        return Entries(views, Extras(read_scalars=lambda: scalars))

    if only is None:
        views, _ = indexes.merged(folder, loose_files(folder), of_file, {})
        return views
    return indexes.tensors_in(folder, only, of_file)


def loose_files(folder: Folder) -> list[str]:
    """Returns every safetensors file that is directly in the folder."""
    return [name for name in folder.names() if name.endswith(".safetensors")]


def side_folder(folder: Folder) -> Folder:
    """Returns the folder of the config and the tokenizer that go with the weights.

    That is another one only if an export of version 0.1 was killed while its index pointed into its draft.
    """
    if not isinstance(folder, LocalFolder) or not folder.has(INDEX):
        return folder
    if not any(name.startswith(OLD_DRAFTS) for name in folder.listed()[1]):
        return folder
    first_file = next(iter(indexes.weight_map_of(folder, INDEX).values()), "")
    draft = posixpath.dirname(first_file)
    if draft.startswith(OLD_DRAFTS) and folder.has(f"{draft}/config.json"):
        return folder.below(draft)
    return folder
