"""Putting a finished draft in place, so that a kill at any moment leaves the old checkpoint or the new one.

The files of a folder are switched by turning one link, or where there are no links, under a journal. The folder
itself stays, with its owner, its permissions and its other files. The next writer finishes whatever a kill cut short.
"""

import contextlib
import json
import os
import posixpath
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

from shardax.errors import CheckpointError
from shardax.io.files.disk import LocalFolder, sync
from shardax.io.files.file import File
from shardax.io.files.folder import Folder, WritableFolder, is_inside
from shardax.io.files.json_text import parse_json

PREFIX = ".shardax-"

_JOURNAL_VERSION = 1
_COMPARED_BYTES = 64 << 20


def replacement_of(path: Path) -> Path:
    """Returns where version 0.1 kept a new Orbax checkpoint from when it was whole until it had taken `path`."""
    return path.parent / f".{path.name}.new"


def finish_folder(path: Path) -> None:
    """Moves such a replacement to `path`, from wherever its writer stopped."""
    parent = LocalFolder(path.parent)
    new = replacement_of(path)
    old = path.parent / f".{path.name}.old"
    if os.path.exists(new):
        if path.exists():
            parent.remove(old.name)
            path.rename(old)
        new.rename(path)
    if os.path.exists(old):
        parent.remove(old.name)


def replace_files(
    folder: WritableFolder, scope: str, draft: str, obsolete: Collection[str], entries: Sequence[str]
) -> None:
    """Moves the files of the subfolder `draft` up, and deletes the `obsolete` ones. Readers start from `entries`."""
    names = [name for name in folder.below(draft).walk() if not name.startswith(PREFIX)]
    if len(names) == 1 and set(obsolete) <= set(names):
        return folder.move(f"{draft}/{names[0]}", names[0])
    if not (isinstance(folder, LocalFolder) and _turned_link(folder, scope, draft, {*names, *obsolete})):
        journal = {
            "version": _JOURNAL_VERSION,
            "draft": draft,
            "files": sorted(
                (n for n in names if n in entries or not _same(folder, f"{draft}/{n}", n)),
                key=entries.__contains__,
            ),
            "removed": sorted(set(obsolete) - set(names)),
            "entries": list(entries),
        }
        folder.write(f"{draft}/{scope}.journal", json.dumps(journal).encode())
        folder.move(f"{draft}/{scope}.journal", f"{scope}.journal")
    return finish_files(folder, scope)


def finish_files(folder: WritableFolder, scope: str) -> None:
    """Ends a switch of files, from wherever an earlier call stopped."""
    if isinstance(folder, LocalFolder):
        _settle_links(folder, scope)
    folder.refresh()
    if not folder.has(f"{scope}.journal"):
        return
    journal = _journal(folder, f"{scope}.journal")
    waiting = [name for name in journal["files"] if folder.has(f"{journal['draft']}/{name}")]
    # Other tools know no journal. They had better find nothing for a moment than a mixture.
    for name in journal["entries"] if len(waiting) > 1 else ():
        if name in waiting or name in journal["removed"]:
            folder.remove(name)
    for name in waiting:
        folder.move(f"{journal['draft']}/{name}", name)
    for name in journal["removed"]:
        _remove(folder, name)
    folder.remove(f"{scope}.journal")


def switched(folder: Folder) -> Folder:
    """Returns the folder as it will be once the switches in its journals have ended."""
    for name in folder.listed()[0]:
        if name.startswith(PREFIX) and name.endswith(".journal"):
            folder = _Switched(folder, _journal(folder, name))
    return folder


class _Switched(Folder):
    def __init__(self, folder: Folder, journal: dict[str, Any]) -> None:
        super().__init__(folder.name)
        staged = {name: f"{journal['draft']}/{name}" for name in journal["files"]}
        self._folder = folder
        self._removed = set(journal["removed"])
        self._places = {name: place if folder.has(place) else name for name, place in staged.items()}

    def listed(self, subfolder: str = "") -> tuple[list[str], list[str]]:
        files, folders = self._folder.listed(subfolder)
        names = {*(posixpath.join(subfolder, name) for name in files), *self._places} - self._removed
        return [base for level, base in map(posixpath.split, names) if level == subfolder], folders

    def staged(self) -> dict[str, str]:
        return self._folder.staged() | {name: place for name, place in self._places.items() if place != name}

    def file(self, name: str) -> File:
        return self._folder.file(self._places.get(name, name))

    def path(self, name: str) -> Any:
        return self._folder.path(self._places.get(name, name))


def _journal(folder: Folder, name: str) -> dict[str, Any]:
    journal = folder.json(name)
    lists = [journal.get(key) for key in ("files", "removed", "entries")]
    names = [
        journal.get("draft"),
        *(n for found in lists for n in (found if isinstance(found, list) else [None])),
    ]
    if journal.get("version") != _JOURNAL_VERSION or not all(
        isinstance(n, str) and is_inside(n) for n in names
    ):
        raise CheckpointError(
            f"{folder.name}/{name} is no journal of version {_JOURNAL_VERSION}. Upgrade shardax, or write "
            "the checkpoint to another folder."
        )
    return journal


def _same(folder: Folder, first: str, second: str) -> bool:
    if not folder.has(second) or not folder.file(first).size == folder.file(second).size <= _COMPARED_BYTES:
        return False
    return folder.read(first) == folder.read(second)


def _turned_link(folder: LocalFolder, scope: str, draft: str, names: Collection[str]) -> bool:
    """Makes each name a link through one that leads to the old files, and then turns that one to the draft."""
    root = folder.root
    old = f"{draft}-old"
    current = f"{scope}.current"

    def link(name: str, target: str) -> None:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        os.symlink(
            os.path.relpath(root / target, os.path.realpath((root / name).parent)), root / draft / PREFIX
        )
        os.replace(root / draft / PREFIX, root / name)

    try:
        for name in filter(folder.has, names):
            (root / old / name).parent.mkdir(parents=True, exist_ok=True)
            os.link(os.path.realpath(root / name), root / old / name)
        (root / old).mkdir(exist_ok=True)
        (root / old / f"{scope}.names").write_text(json.dumps(sorted(names)))
        os.link(root / old / f"{scope}.names", root / draft / f"{scope}.names")
        link(current, old)
    except OSError:  # the file system lacks one kind of link
        return False
    _sync_folders(root, [current, *(f"{old}/{name}" for name in names)])
    for name in names:
        link(name, f"{current}/{name}")
    _sync_folders(root, names)
    link(current, draft)
    sync(root)
    return True


def _settle_links(folder: LocalFolder, scope: str) -> None:
    """Replaces each link through the turning one by the file that it leads to."""
    root = folder.root
    current = f"{scope}.current"
    listing = f"{current}/{scope}.names"
    names = parse_json(folder.read(listing), listing, list) if folder.has(listing) else []
    names = [name for name in names if isinstance(name, str) and is_inside(name)]
    for name in names:
        if not (root / name).is_symlink() or current not in os.readlink(root / name):
            continue
        if folder.has(name):
            os.replace(root / current / name, root / name)
        else:
            _remove(folder, name)
    _sync_folders(root, names)
    folder.remove(current)


def _remove(folder: WritableFolder, name: str) -> None:
    """Deletes a file, and the subfolders that are empty without it."""
    folder.remove(name)
    with contextlib.suppress(OSError):
        while isinstance(folder, LocalFolder) and (name := posixpath.dirname(name)):
            os.rmdir(folder.root / name)


def _sync_folders(root: Path, names: Collection[str]) -> None:
    """Makes these names durable."""
    for subfolder in {posixpath.dirname(name) for name in names}:
        with contextlib.suppress(FileNotFoundError):
            sync(root / subfolder)
