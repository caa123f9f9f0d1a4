"""The small files that belong with a model's weights: its tokenizer, templates, processors and code."""

import contextlib
import fnmatch
import posixpath
import re
from collections.abc import Iterator, Mapping
from pathlib import Path

from shardax.aliases import Parsed
from shardax.errors import CheckpointError
from shardax.io.files.folder import Folder, RemotePath, is_inside
from shardax.io.files.json_text import parse_json
from shardax.io.schemes.registry import SETTINGS_FILES
from shardax.io.views.checkpoint import Checkpoint
from shardax.limits import MAX_JSON_BYTES

ADAPTER_CONFIG = "adapter_config.json"
GENERATION_CONFIG = "generation_config.json"

_TOKENIZER = (
    "tokenizer*.json",
    "added_tokens.json",
    "special_tokens_map.json",
    "tekken.json",
    "merges.txt",
    "vocab.json",
    "vocab.txt",
    "tokenizer.model.v*",
    "*.tiktoken",
    "*.spm",
    "bpe.codes",
    "*token*.model",
    "*piece*.model",
    "spm*.model",
)
_SETTINGS = (
    "chat_template.jinja",
    "chat_template.json",
    "additional_chat_templates/*",
    GENERATION_CONFIG,
    "*processor_config.json",
    "normalizer.json",
    "modules.json",
    "sentence_*_config.json",
    "config_sentence_transformers.json",
)
# These go with a model, but one that lies in a folder may as well be its owner's.
_OTHERS = ("*.model", "LICEN[CS]E*", "NOTICE*", ADAPTER_CONFIG, *SETTINGS_FILES)
_SUBFOLDERS = ("", "additional_chat_templates")
_RELATIVE_IMPORT = re.compile(rb"^\s*from\s+\.([\w.]*)\s+import\s+\(?\s*([\w, ]+)", re.MULTILINE)


def of(checkpoint: Checkpoint) -> dict[str, bytes]:
    """Reads the side files that readers look for by name, and those that they or the config name. None is run."""
    if checkpoint._side_files is not None:
        return dict(checkpoint._side_files)
    names = [name for level in _SUBFOLDERS for name in checkpoint._listed(level)]
    waiting = [name for name in names if _is_among(name, _TOKENIZER + _SETTINGS + _OTHERS)]
    waiting += _named_in(checkpoint.config)
    found: dict[str, bytes] = {}
    while waiting:
        name = posixpath.normpath(waiting.pop())
        if name in found or not is_inside(name):
            continue
        content = read(checkpoint, name)
        if content is not None:
            found[name] = content
            waiting += _needed_by(name, content, checkpoint)
    return dict(sorted(found.items()))


def read(checkpoint: Checkpoint, name: str) -> bytes | None:
    """Returns the content of one file beside the weights, or None if there is none."""
    path = checkpoint.side_file(name)
    return None if path is None else _content(path, f"{name} beside the weights of {checkpoint.name}")


def read_by_name(folder: Folder) -> set[str]:
    """Lists the folder's files that change how a reader treats whichever weights lie beside them."""
    names = (name for level in _SUBFOLDERS for name in folder.names(level))
    return {name for name in names if _is_among(name, _TOKENIZER + _SETTINGS)}


def is_of_tokenizer(name: str) -> bool:
    """Returns whether the file is one of a tokenizer's."""
    return _is_among(name, _TOKENIZER)


def _content(path: Path | RemotePath, subject: str) -> bytes:
    try:
        # A remote folder checks the size itself.
        if isinstance(path, Path) and (size := path.stat().st_size) > MAX_JSON_BYTES:
            raise CheckpointError(f"{subject} has {size} bytes, and the limit is {MAX_JSON_BYTES}.")
        return path.read_bytes()
    except OSError as error:
        raise CheckpointError(f"{subject} cannot be read: {error}.") from error


def _is_among(name: str, globs: tuple[str, ...]) -> bool:
    return any(fnmatch.fnmatchcase(name, glob) for glob in globs)


def _needed_by(name: str, content: bytes, checkpoint: Checkpoint) -> Iterator[str]:
    """Yields the further files that a side file refers to."""
    if name.endswith(".py"):
        yield from _imported_by(name, content)
    elif name.endswith("_config.json"):
        with contextlib.suppress(CheckpointError):  # it is carried as it is, and its own reader will object
            yield from _named_in(parse_json(content, name))
    elif name == "modules.json":  # sentence-transformers keeps each further stage in a subfolder
        with contextlib.suppress(CheckpointError, KeyError, TypeError):
            for stage in parse_json(content, name, list):
                if is_inside(stage["path"]):
                    yield from checkpoint._listed(stage["path"])


def _imported_by(name: str, code: bytes) -> Iterator[str]:
    """Yields the files of the relative imports in the Python file `name`."""
    for module, members in _RELATIVE_IMPORT.findall(code):
        modules = [module] if module else members.split(b",")  # `from . import a, b`
        for imported in modules:
            yield posixpath.join(posixpath.dirname(name), _file_of(imported.decode().strip()))


def _file_of(module: str) -> str:
    return module.replace(".", "/") + ".py"


def _named_in(settings: Parsed) -> Iterator[str]:
    """Yields the code files that a config's `auto_map` names, at any depth."""
    if not isinstance(settings, Mapping):
        return
    for key, value in settings.items():
        if key == "auto_map":
            yield from _files_of_classes(value)
        else:
            yield from _named_in(value)


def _files_of_classes(auto_map: Parsed) -> Iterator[str]:
    entries = auto_map.values() if isinstance(auto_map, Mapping) else [auto_map]
    for entry in entries:
        classes = entry if isinstance(entry, list) else [entry]
        for name in classes:
            if isinstance(name, str) and "--" not in name:  # with "--" it is in another repository
                module, _, _ = name.rpartition(".")
                yield _file_of(module)
