"""Folders under s3:// and gs://, through obstore."""

import contextlib
import datetime
import posixpath
import secrets
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import obstore
from obstore import exceptions
from obstore.store import GCSStore, S3Store

from shardax.errors import CheckpointError, UnreachableError
from shardax.io.files.credentials import aws_provider, google_provider
from shardax.io.files.file import File, RemoteFile
from shardax.io.files.folder import Sink, WritableFolder

RETRIES = 8
RETRY_SECONDS = 60
"""A request that fails is repeated this often, with growing pauses, for at most this long."""

_PART_BYTES = 8 << 20
_PARTS_AT_ONCE = 8
_MOST_PARTS = 9000  # S3 takes 10,000
_LARGEST_COPY = 5 << 30  # of S3's, in one request
_ABSENT = (exceptions.NotFoundError, FileNotFoundError)
_CONTESTED = (exceptions.AlreadyExistsError, exceptions.PreconditionError, *_ABSENT)


class StoreFolder(WritableFolder):
    """The objects below a URL. It lists each level once, so that sizes and versions are of one moment."""

    streams = True

    def __init__(self, url: str, store: Any = None) -> None:
        super().__init__(url.rstrip("/"))
        scheme, _, rest = self.name.partition("://")
        bucket, _, self._prefix = rest.partition("/")
        with _reading(self.name):
            self._store = store or _client(scheme, bucket)
        self._levels: dict[str, tuple[dict[str, Any], list[str]]] = {}

    def listed(self, subfolder: str = "") -> tuple[list[str], list[str]]:
        objects, folders = self._level(subfolder)
        return list(objects), folders

    def file(self, name: str) -> File:
        subfolder, base = posixpath.split(name)
        if (found := self._level(subfolder)[0].get(base)) is None:
            raise CheckpointError(f"{self.name}/{name} does not exist.")
        return _StoreFile(self._store, f"{self.name}/{name}", found)

    def below(self, subfolder: str) -> "StoreFolder":
        return StoreFolder(f"{self.name}/{subfolder}", self._store)

    def refresh(self) -> None:
        self._levels = {}

    def sink(self, name: str, size: int) -> Sink:
        return _Upload(self._store, self._key(name), size)

    def move(self, name: str, new_name: str) -> None:
        with self._writing():
            size = obstore.head(self._store, self._key(name))["size"]
            if _PART_BYTES < size <= _LARGEST_COPY:
                obstore.copy(self._store, self._key(name), self._key(new_name))
            else:
                found = obstore.get(self._store, self._key(name))
                data: Any = iter(found) if size > _PART_BYTES else found.bytes()
                obstore.put(
                    self._store, self._key(new_name), data, chunk_size=max(_PART_BYTES, size // _MOST_PARTS)
                )
            obstore.delete(self._store, self._key(name))

    def remove(self, name: str) -> None:
        keys = [self._key(found) for found in ([name] if self.has(name) else self.walk(name))]
        for key in keys:
            with self._writing(), contextlib.suppress(*_ABSENT):
                obstore.delete(self._store, key)

    def version(self, name: str) -> Any:
        with self._writing(), contextlib.suppress(*_ABSENT):
            return _version(obstore.head(self._store, self._key(name)))
        return None

    def claim(self, name: str, version: Any) -> Any:
        with self._writing(), contextlib.suppress(*_CONTESTED):
            return _version(
                obstore.put(self._store, self._key(name), secrets.token_bytes(8), mode=version or "create")
            )
        return None

    def _key(self, name: str) -> str:
        return posixpath.join(self._prefix, name)

    def _level(self, subfolder: str) -> tuple[dict[str, Any], list[str]]:
        if (level := self._levels.get(subfolder)) is None:
            prefix = self._key(subfolder).rstrip("/")
            with _reading(self.name):
                found = obstore.list_with_delimiter(self._store, prefix or None)
            # Consoles mark a folder with an empty object of its name.
            objects = {posixpath.basename(o["path"]): o for o in found["objects"] if o["path"] != prefix}
            level = self._levels[subfolder] = (
                objects,
                [posixpath.basename(p) for p in found["common_prefixes"]],
            )
        return level

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except exceptions.BaseError as error:
            raise OSError(_cause(error)) from error
        finally:
            self.refresh()


class _StoreFile(RemoteFile):
    def __init__(self, store: Any, name: str, listed: Any) -> None:
        self.name = name
        self.size = listed["size"]
        self._store = store
        self._key = listed["path"]
        self._tag = listed["e_tag"]
        self.fingerprint = f"{self.size}:{self._tag}"

    def fetch(self, start: int, stop: int) -> Iterator[Any]:
        with _reading(self.name):
            try:
                options: Any = {"range": (start, stop), "if_match": self._tag}
                yield from obstore.get(self._store, self._key, options=options).stream(1 << 20)
            except (exceptions.PreconditionError, *_ABSENT):
                raise self._changed() from None


class _Upload:
    """Sends what it is given in order. What comes early waits in memory."""

    def __init__(self, store: Any, key: str, size: int) -> None:
        self._size = size
        self._sent = 0
        self._waiting = 0
        self._parts: dict[int, Any] = {}
        self._changed = threading.Condition()
        self._given_up = False
        pool = ThreadPoolExecutor(1)
        part_bytes = max(_PART_BYTES, size // _MOST_PARTS)
        self._upload = pool.submit(self._send, store, key, part_bytes)
        self._upload.add_done_callback(lambda _: self._give_up())
        pool.shutdown(wait=False)

    def write(self, offset: int, data: Any) -> None:
        with self._changed:
            self._parts[offset], self._waiting = data, self._waiting + len(data)
            self._changed.notify_all()
            self._changed.wait_for(
                lambda: self._given_up or self._sent not in self._parts or self._waiting < 4 * _PART_BYTES
            )
        if self._given_up:
            self._upload.result()

    def close(self) -> None:
        self._give_up()
        self._upload.result()

    def abort(self) -> None:
        with self._changed:
            self._parts.clear()
        self._give_up()
        self._upload.exception()

    def _give_up(self) -> None:
        with self._changed:
            self._given_up = True
            self._changed.notify_all()

    def _send(self, store: Any, key: str, part_bytes: int) -> None:
        try:
            data: Any = b"".join(self._in_order()) if self._size <= part_bytes else self._in_order()
            multipart = self._size > part_bytes
            obstore.put(
                store,
                key,
                data,
                use_multipart=multipart,
                chunk_size=part_bytes,
                max_concurrency=_PARTS_AT_ONCE,
            )
        except exceptions.BaseError as error:
            raise OSError(_cause(error)) from error

    def _in_order(self) -> Iterator[Any]:
        while self._sent < self._size:
            with self._changed:
                self._changed.wait_for(lambda: self._given_up or self._sent in self._parts)
                if (data := self._parts.pop(self._sent, None)) is None:
                    raise OSError(f"the upload was given up after {self._sent} of {self._size} bytes")
                self._sent, self._waiting = self._sent + len(data), self._waiting - len(data)
                self._changed.notify_all()
            yield memoryview(data)


def _client(scheme: str, bucket: str) -> Any:
    retries: Any = {"max_retries": RETRIES, "retry_timeout": datetime.timedelta(seconds=RETRY_SECONDS)}
    # Only an endpoint that the user has set can be plain HTTP.
    options: dict[str, Any] = {
        "retry_config": retries,
        "client_options": {"allow_http": True, "timeout": "300s"},
    }
    if scheme == "gs":
        return GCSStore(bucket, credential_provider=google_provider(), **options)
    return S3Store(bucket, credential_provider=aws_provider(), **options)


@contextlib.contextmanager
def _reading(name: str) -> Iterator[None]:
    try:
        yield
    except (exceptions.PermissionDeniedError, exceptions.UnauthenticatedError) as error:
        raise CheckpointError(f"{name} refuses these credentials: {_cause(error)}") from error
    except (exceptions.BaseError, FileNotFoundError, ValueError) as error:
        raise UnreachableError(
            f"{name} cannot be read: {_cause(error)}. Check the bucket's name, region and endpoint, "
            "and the credentials."
        ) from error


def _version(described: Any) -> dict[str, Any]:
    return {name: described[name] for name in ("e_tag", "version") if described[name] is not None}


def _cause(error: Exception) -> str:
    return " ".join(str(error).partition("\n\nDebug source")[0].split())
