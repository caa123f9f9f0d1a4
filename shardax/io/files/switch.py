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
from typing import NamedTuple

from shardax.errors import CheckpointError
from shardax.io.files.disk import LocalFolder, sync
from shardax.io.files.file import File
from shardax.io.files.folder import Folder, RemotePath, WritableFolder, is_inside
from shardax.io.files.json_text import parse_json

PREFIX = ".shardax-"

_JOURNAL_VERSION = 1
_COMPARED_BYTES = 64 << 20


class _Journal(NamedTuple):
    """The steps of a switch without links.

    Attributes:
        draft: The subfolder that holds the new files.
        files: The files to move up from it, in order.
        removed: The old files to delete.
        entries: The files from which readers start.
    """

    draft: str
    files: list[str]
    removed: list[str]
    entries: list[str]


def replacement_of(path: Path) -> Path:
    """Returns where version 0.1 kept a new Orbax checkpoint from when it was whole until it had taken `path`."""
    return path.parent / f".{path.name}.new"


def finish_folder(path: Path) -> None:
    """Moves the replacement that `replacement_of` names to `path`, from wherever its writer stopped."""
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
        folder.move(f"{draft}/{names[0]}", names[0])
        return
    is_switched = False
    if isinstance(folder, LocalFolder):
        is_switched = _switch_by_link(folder, scope, draft, {*names, *obsolete})
    if not is_switched:
        changed = [name for name in names if name in entries or not _same(folder, f"{draft}/{name}", name)]
        changed.sort(key=lambda name: name in entries)  # the entries move last
        removed = sorted(set(obsolete) - set(names))
        _write_journal(folder, f"{scope}.journal", _Journal(draft, changed, removed, list(entries)))
    finish_files(folder, scope)


def finish_files(folder: WritableFolder, scope: str) -> None:
    """Ends a switch of files, from wherever an earlier call stopped."""
    if isinstance(folder, LocalFolder):
        _settle_links(folder, scope)
    folder.refresh()
    if not folder.has(f"{scope}.journal"):
        return
    journal = _read_journal(folder, f"{scope}.journal")
    waiting = [name for name in journal.files if folder.has(f"{journal.draft}/{name}")]
    if len(waiting) > 1:
        # Other tools know no journal. They had better find nothing for a moment than a mixture.
        for name in journal.entries:
            if name in waiting or name in journal.removed:
                folder.remove(name)
    for name in waiting:
        folder.move(f"{journal.draft}/{name}", name)
    for name in journal.removed:
        _remove(folder, name)
    folder.remove(f"{scope}.journal")


def switched(folder: Folder) -> Folder:
    """Returns the folder as it will be once the switches in its journals have ended."""
    for name in folder.listed()[0]:
        if name.startswith(PREFIX) and name.endswith(".journal"):
            folder = _Switched(folder, _read_journal(folder, name))
    return folder


class _Switched(Folder):
    """A folder as it will be once one journal has been carried out."""

    def __init__(self, folder: Folder, journal: _Journal) -> None:
        super().__init__(folder.name)
        staged = {name: f"{journal.draft}/{name}" for name in journal.files}
        self._folder = folder
        self._removed = set(journal.removed)
        self._places = {name: place if folder.has(place) else name for name, place in staged.items()}

    def listed(self, subfolder: str = "") -> tuple[list[str], list[str]]:
        files, folders = self._folder.listed(subfolder)
        present = {posixpath.join(subfolder, name) for name in files}
        names = (present | self._places.keys()) - self._removed
        return [base for level, base in map(posixpath.split, names) if level == subfolder], folders

    def staged(self) -> dict[str, str]:
        return self._folder.staged() | {name: place for name, place in self._places.items() if place != name}

    def file(self, name: str) -> File:
        return self._folder.file(self._places.get(name, name))

    def path(self, name: str) -> Path | RemotePath:
        return self._folder.path(self._places.get(name, name))


def _write_journal(folder: WritableFolder, name: str, journal: _Journal) -> None:
    """Writes the journal into its draft and moves it up, so that it appears whole."""
    content = json.dumps({"version": _JOURNAL_VERSION, **journal._asdict()})
    folder.write(f"{journal.draft}/{name}", content.encode())
    folder.move(f"{journal.draft}/{name}", name)


def _read_journal(folder: Folder, name: str) -> _Journal:
    stored = folder.json(name)
    lists = [[stored.get("draft")], stored.get("files"), stored.get("removed"), stored.get("entries")]
    if stored.get("version") != _JOURNAL_VERSION or not all(map(_are_names_inside, lists)):
        raise CheckpointError(
            f"{folder.name}/{name} is no journal of version {_JOURNAL_VERSION}. Upgrade shardax, or write "
            "the checkpoint to another folder."
        )
    return _Journal(stored["draft"], stored["files"], stored["removed"], stored["entries"])


def _are_names_inside(names: object) -> bool:
    return isinstance(names, list) and all(isinstance(name, str) and is_inside(name) for name in names)


def _same(folder: Folder, first: str, second: str) -> bool:
    """Returns whether two files are known to be equal. Large ones are not compared."""
    if not folder.has(second):
        return False
    size = folder.file(first).size
    if size != folder.file(second).size or size > _COMPARED_BYTES:
        return False
    return folder.read(first) == folder.read(second)


def _switch_by_link(folder: LocalFolder, scope: str, draft: str, names: Collection[str]) -> bool:
    """Switches all `names` at once. Returns False, with nothing switched, if the file system lacks links.

    Each name first becomes a link through `<scope>.current`, which leads to hard links of the old files.
    That one link is then replaced by one to the draft.
    """
    root = folder.root
    old = f"{draft}-old"
    current = f"{scope}.current"

    def link(name: str, target: str) -> None:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        relative = os.path.relpath(root / target, os.path.realpath((root / name).parent))
        temporary = root / draft / PREFIX
        os.symlink(relative, temporary)
        os.replace(temporary, root / name)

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
    """Replaces each link through `<scope>.current` by the file that it leads to."""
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
    if not isinstance(folder, LocalFolder):
        return
    parent = posixpath.dirname(name)
    with contextlib.suppress(OSError):  # the first that is not empty ends it
        while parent:
            os.rmdir(folder.root / parent)
            parent = posixpath.dirname(parent)


def _sync_folders(root: Path, names: Collection[str]) -> None:
    """Makes these names durable."""
    for subfolder in {posixpath.dirname(name) for name in names}:
        with contextlib.suppress(FileNotFoundError):
            sync(root / subfolder)
