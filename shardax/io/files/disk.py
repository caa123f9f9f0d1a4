"""Folders on this machine, mounted ones included."""

import contextlib
import errno
import fcntl
import os
import secrets
import shutil
import time
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from shardax.errors import CheckpointError
from shardax.io.files.file import Bytes, File, LocalFile, as_memoryview
from shardax.io.files.folder import WAIT_SECONDS, Sink, Version, WritableFolder, busy


class LocalFolder(WritableFolder):
    """The folder at `root`."""

    streams = False

    def __init__(self, root: Path) -> None:
        super().__init__(str(root))
        self.root = root

    def listed(self, subfolder: str = "") -> tuple[list[str], list[str]]:
        try:
            entries = list(os.scandir(self.root / subfolder))
        except (FileNotFoundError, NotADirectoryError):
            entries = []
        except OSError as error:
            raise CheckpointError(f"{self.root / subfolder} cannot be listed: {error.strerror}.") from error
        files = [entry.name for entry in entries if entry.is_file()]
        folders = [entry.name for entry in entries if entry.is_dir()]
        return files, folders

    def has(self, name: str) -> bool:
        return os.path.isfile(self.root / name)

    def file(self, name: str) -> File:
        return LocalFile(self.root / name)

    def path(self, name: str) -> Path:
        return self.root / name

    def below(self, subfolder: str) -> "LocalFolder":
        return LocalFolder(self.root / subfolder)

    def sink(self, name: str, size: int) -> Sink:
        (self.root / name).parent.mkdir(parents=True, exist_ok=True)
        return _DiskSink(self.root / name)

    def move(self, name: str, new_name: str) -> None:
        (self.root / new_name).parent.mkdir(parents=True, exist_ok=True)
        os.replace(self.root / name, self.root / new_name)
        sync((self.root / new_name).parent)

    def remove(self, name: str) -> None:
        path = self.root / name
        if path.is_dir() and not path.is_symlink():
            shutil.rmtree(path, ignore_errors=True)  # NFS keeps a file that another host still has open
        else:
            path.unlink(missing_ok=True)

    def version(self, name: str) -> Version | None:
        try:
            entries = os.listdir(self.root / name)
        except FileNotFoundError:
            return None
        return {"entry": entries[0]} if entries else {}

    def claim(self, name: str, version: Version | None) -> Version | None:
        # On a disk the lease is a folder with one empty entry. That takes no space, and is renamed in one step.
        path = self.root / name
        entry = secrets.token_hex(8)
        try:
            if version:
                os.rename(path / version["entry"], path / entry)
            else:
                path.mkdir(parents=True, exist_ok=version is not None)
                (path / entry).touch()
        except (FileExistsError, FileNotFoundError):
            return None
        return {"entry": entry}

    @contextlib.contextmanager
    def lock(self, name: str) -> Iterator[None]:
        path = self.root / name
        deadline = time.monotonic() + WAIT_SECONDS
        self.root.mkdir(parents=True, exist_ok=True)
        while True:
            with open(path, "ab") as file:
                if _locked(file) and _is_at(file, path):
                    try:
                        yield
                    finally:
                        path.unlink(missing_ok=True)
                    return
            if time.monotonic() > deadline:
                raise busy()
            time.sleep(0.02)


class _DiskSink:
    def __init__(self, path: Path) -> None:
        self._descriptor = os.open(path, os.O_WRONLY | os.O_CREAT, 0o666)

    def write(self, offset: int, data: Bytes) -> None:
        unwritten = as_memoryview(data)
        while unwritten:
            count = os.pwrite(self._descriptor, unwritten, offset)
            offset += count
            unwritten = unwritten[count:]

    def close(self) -> None:
        try:
            os.fsync(self._descriptor)
        finally:
            self.abort()

    def abort(self) -> None:
        descriptor = self._descriptor
        self._descriptor = -1
        if descriptor >= 0:
            os.close(descriptor)


def sync(path: Path) -> None:
    """Makes a file's content, or a folder's list of names, durable."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _is_at(file: BinaryIO, path: Path) -> bool:
    """Returns whether the open file is still the one at `path`. The last holder of a lock deletes its file."""
    try:
        return os.path.samestat(os.stat(path), os.fstat(file.fileno()))
    except FileNotFoundError:
        return False


def _locked(file: BinaryIO) -> bool:
    """Tries to lock the file without waiting, and returns whether the writer may go on."""
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        # Some cluster file systems have no locks. There the later writer takes the earlier one's draft away.
        return error.errno in (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)
    return True
