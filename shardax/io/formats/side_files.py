"""The small files that belong with a model's weights: its tokenizer, templates, processors and code."""

import contextlib
import fnmatch
import posixpath
import re
import warnings
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from shardax.errors import CheckpointError, ShardaxWarning
from shardax.io.files.file import checksum
from shardax.io.files.folder import Folder, is_inside
from shardax.io.files.json_text import parse_json
from shardax.io.formats.weight_names import names_of
from shardax.io.schemes.registry import SETTINGS_FILES
from shardax.io.views.checkpoint import Checkpoint

CARRIED_KEY = "shardax.side_files"
"""The entry in the index's metadata with the checksum of each file that the export took from its source."""

ADAPTER_CONFIG = "adapter_config.json"

_TOKENIZER = (
    *("tokenizer*.json", "added_tokens.json", "special_tokens_map.json", "tekken.json", "merges.txt"),
    *("vocab.json", "vocab.txt", "*.model", "tokenizer.model.v*", "*.tiktoken", "*.spm", "bpe.codes"),
)
_OTHERS = (
    *("chat_template.jinja", "chat_template.json", "additional_chat_templates/*"),
    *("generation_config.json", "*processor_config.json", "normalizer.json", "modules.json"),
    *("sentence_*_config.json", "config_sentence_transformers.json", "LICEN[CS]E*", "NOTICE*"),
    ADAPTER_CONFIG,
    *SETTINGS_FILES,
)
_SUBFOLDERS = ("", "additional_chat_templates")
_RELATIVE_IMPORT = re.compile(rb"^\s*from\s+\.([\w.]*)\s+import\s+\(?\s*([\w, ]+)", re.MULTILINE)


def of(checkpoint: Checkpoint) -> dict[str, bytes]:
    """Those that readers look for by name, and those that they or the config name in turn. None is ever run."""
    if checkpoint._carried is not None:
        return dict(checkpoint._carried)
    names = [name for level in _SUBFOLDERS for name in checkpoint._listed(level)]
    waiting = [name for name in names if _is_among(name, _TOKENIZER + _OTHERS)] + list(
        _named_in(checkpoint.config)
    )
    found: dict[str, bytes] = {}
    while waiting:
        name = posixpath.normpath(waiting.pop())
        if name not in found and is_inside(name) and (path := checkpoint.side_file(name)) is not None:
            try:
                found[name] = path.read_bytes()
            except OSError as error:
                raise CheckpointError(
                    f"{name} beside the weights of {checkpoint.name} cannot be read: {error}."
                ) from error
            waiting += _needed_by(name, found[name], checkpoint)
    return dict(sorted(found.items()))


def sparing_users_own(files: Mapping[str, bytes], folder: Folder, given: Collection[str]) -> dict[str, bytes]:
    """`files` without those that would replace what the user has put into the folder, or contradict it."""
    ours = _carried_before(folder).union(given)
    present = set(filter(folder.has, (*files, "tokenizer.json", "tokenizer.model")))
    own = sorted(n for n in present - ours if n not in files or folder.read(n) != files[n])
    # A tokenizer is a set of files, and half of each of two is neither.
    has_tokenizer = any(_is_among(name, _TOKENIZER) for name in own)
    kept = {
        n: data
        for n, data in files.items()
        if n not in own and not (has_tokenizer and _is_among(n, _TOKENIZER))
    }
    if len(kept) < len(files):
        warnings.warn(
            f"{folder.name} has its own {', '.join(own)}. They stay, and the source's "
            f"{'tokenizer is' if has_tokenizer else 'are'} not written. To have those, delete these first.",
            ShardaxWarning,
            stacklevel=5,
        )
    return kept


def superseded(files: Collection[str], folder: Folder) -> set[str]:
    """The files of an earlier export's tokenizer, if `files` bring another."""
    tokenizer = {name for name in _carried_before(folder) if _is_among(name, _TOKENIZER)}
    return tokenizer if any(_is_among(name, _TOKENIZER) for name in files) else set()


def _carried_before(folder: Folder) -> set[str]:
    """The files that an earlier export put into the folder, and that nobody has changed since."""
    found = set()
    for index in (name for name in folder.names() if name.endswith(".json") and names_of(name)):
        with contextlib.suppress(CheckpointError, AttributeError, KeyError, TypeError):
            found |= {
                n
                for n, known in folder.json(index)["metadata"][CARRIED_KEY].items()
                if is_inside(n) and folder.has(n) and checksum(folder.read(n)) == known
            }
    return found


def _is_among(name: str, globs: tuple[str, ...]) -> bool:
    return any(fnmatch.fnmatchcase(name, glob) for glob in globs)


def _needed_by(name: str, content: bytes, checkpoint: Checkpoint) -> Iterator[str]:
    if name.endswith(".py"):
        for module, members in _RELATIVE_IMPORT.findall(content):
            for target in [module] if module else members.split(b","):
                yield posixpath.join(
                    posixpath.dirname(name), target.decode().strip().replace(".", "/") + ".py"
                )
    elif name.endswith("_config.json"):
        with contextlib.suppress(CheckpointError):  # it is carried as it is, and its own reader will object
            yield from _named_in(parse_json(content, name))
    elif name == "modules.json":  # sentence-transformers keeps each further stage in a subfolder
        with contextlib.suppress(CheckpointError, KeyError, TypeError):
            for stage in parse_json(content, name, list):
                yield from checkpoint._listed(stage["path"]) if is_inside(stage["path"]) else ()


def _named_in(settings: Any) -> Iterator[str]:
    """The code files that a config's `auto_map` names, at any depth."""
    for key, value in settings.items() if isinstance(settings, Mapping) else ():
        if key != "auto_map":
            yield from _named_in(value)
            continue
        for names in value.values() if isinstance(value, Mapping) else [value]:
            for name in names if isinstance(names, list) else [names]:
                if isinstance(name, str) and "--" not in name:  # else it is in another repository
                    yield name.rpartition(".")[0].replace(".", "/") + ".py"
