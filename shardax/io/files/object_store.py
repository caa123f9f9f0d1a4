"""Folders under s3:// and gs://, through obstore."""

import contextlib
import datetime
import posixpath
import secrets
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, NamedTuple, cast

import obstore
from obstore import exceptions
from obstore.store import GCSStore, S3Store

from shardax.errors import CheckpointError, UnreachableError
from shardax.io.files.credentials import aws_provider, google_provider
from shardax.io.files.file import Bytes, File, RemoteFile, as_memoryview
from shardax.io.files.folder import Sink, Version, WritableFolder

if TYPE_CHECKING:
    from obstore import GetOptions, ObjectMeta, PutMode, PutResult
    from obstore.store import ClientConfig, RetryConfig

Store = GCSStore | S3Store

RETRIES = 8
RETRY_SECONDS = 60
"""A request that fails is repeated this often, with growing pauses, for at most this long."""

_PART_BYTES = 8 << 20
_PARTS_AT_ONCE = 8
_QUEUED_BYTES = 4 * _PART_BYTES
_LATE_SECONDS = 1  # after which a missing part is taken to come later in the order of writing
_MAX_PARTS = 9000  # S3 takes 10,000
_LARGEST_COPY = 5 << 30  # of S3's, in one request
_ABSENT = (exceptions.NotFoundError, FileNotFoundError)
_LOST_RACE = (exceptions.AlreadyExistsError, exceptions.PreconditionError, *_ABSENT)


class _Listing(NamedTuple):
    """What is directly in one folder."""

    objects: "dict[str, ObjectMeta]"
    folders: list[str]


class StoreFolder(WritableFolder):
    """The objects below a URL. It lists each level once, so that sizes and versions are of one moment."""

    streams = True

    def __init__(self, url: str, store: Store | None = None) -> None:
        super().__init__(url.rstrip("/"))
        scheme, _, rest = self.name.partition("://")
        bucket, _, self._prefix = rest.partition("/")
        with _reading(self.name):
            self._store = store or _client(scheme, bucket)
        self._listings: dict[str, _Listing] = {}

    def listed(self, subfolder: str = "") -> tuple[list[str], list[str]]:
        objects, folders = self._listing(subfolder)
        return list(objects), folders

    def file(self, name: str) -> File:
        subfolder, base = posixpath.split(name)
        found = self._listing(subfolder).objects.get(base)
        if found is None:
            raise CheckpointError(f"{self.name}/{name} does not exist.")
        return _StoreFile(self._store, f"{self.name}/{name}", found)

    def below(self, subfolder: str) -> "StoreFolder":
        return StoreFolder(f"{self.name}/{subfolder}", self._store)

    def refresh(self) -> None:
        self._listings = {}

    def sink(self, name: str, size: int) -> Sink:
        return _Upload(self._store, self._key(name), size)

    def move(self, name: str, new_name: str) -> None:
        key = self._key(name)
        new_key = self._key(new_name)
        with self._writing():
            size = obstore.head(self._store, key)["size"]
            if size <= _PART_BYTES:
                content = obstore.get(self._store, key).bytes()
                obstore.put(self._store, new_key, content, chunk_size=_PART_BYTES)
            elif size <= _LARGEST_COPY:
                obstore.copy(self._store, key, new_key)
            else:
                parts = iter(obstore.get(self._store, key))
                obstore.put(self._store, new_key, parts, chunk_size=_part_bytes(size))
            obstore.delete(self._store, key)

    def remove(self, name: str) -> None:
        files = [name] if self.has(name) else self.walk(name)
        for file in files:
            with self._writing(), contextlib.suppress(*_ABSENT):
                obstore.delete(self._store, self._key(file))

    def version(self, name: str) -> Version | None:
        with self._writing(), contextlib.suppress(*_ABSENT):
            return _version(obstore.head(self._store, self._key(name)))
        return None

    def claim(self, name: str, version: Version | None) -> Version | None:
        mode = cast("PutMode", version or "create")
        with self._writing(), contextlib.suppress(*_LOST_RACE):
            return _version(obstore.put(self._store, self._key(name), secrets.token_bytes(8), mode=mode))
        return None

    def _key(self, name: str) -> str:
        return posixpath.join(self._prefix, name)

    def _listing(self, subfolder: str) -> _Listing:
        listing = self._listings.get(subfolder)
        if listing is not None:
            return listing
        prefix = self._key(subfolder).rstrip("/")
        with _reading(self.name):
            found = obstore.list_with_delimiter(self._store, prefix or None)
        # Consoles mark a folder with an empty object of its name.
        objects = {
            posixpath.basename(meta["path"]): meta for meta in found["objects"] if meta["path"] != prefix
        }
        folders = [posixpath.basename(path) for path in found["common_prefixes"]]
        listing = _Listing(objects, folders)
        self._listings[subfolder] = listing
        return listing

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except exceptions.BaseError as error:
            raise OSError(_cause(error)) from error
        finally:
            self.refresh()


class _StoreFile(RemoteFile):
    def __init__(self, store: Store, name: str, listed: "ObjectMeta") -> None:
        self.name = name
        self.size = listed["size"]
        self._store = store
        self._key = listed["path"]
        self._tag = listed["e_tag"]
        self.fingerprint = f"{self.size}:{self._tag}"

    def fetch(self, start: int, stop: int) -> Iterator[bytes]:
        with _reading(self.name):
            try:
                options: GetOptions = {"range": (start, stop), "if_match": self._tag}
                yield from obstore.get(self._store, self._key, options=options).stream(1 << 20)
            except (exceptions.PreconditionError, *_ABSENT):
                raise self._changed() from None


class _Upload:
    """A sink that uploads its parts in order, on a thread of its own. Parts that come early wait in memory."""

    def __init__(self, store: Store, key: str, size: int) -> None:
        self._size = size
        self._sent = 0
        self._queued_bytes = 0
        self._parts: dict[int, Bytes] = {}
        self._changed = threading.Condition()
        self._ended = False
        self._awaits_late_parts = True
        pool = ThreadPoolExecutor(1)
        self._upload = pool.submit(self._send, store, key)
        self._upload.add_done_callback(lambda _: self._end())
        pool.shutdown(wait=False)

    def write(self, offset: int, data: Bytes) -> None:
        with self._changed:
            self._parts[offset] = data
            self._queued_bytes += len(data)
            self._changed.notify_all()
            self._wait_for_room()
        if self._ended:
            self._upload.result()

    def close(self) -> None:
        self._end()
        self._upload.result()

    def abort(self) -> None:
        with self._changed:
            self._parts.clear()
        self._end()
        self._upload.exception()

    def _wait_for_room(self) -> None:
        """Holds a writer back while the queue is full, unless the upload's next part may be still to be made."""
        while not self._ended and self._queued_bytes >= _QUEUED_BYTES:
            if self._sent in self._parts:
                self._changed.wait()
            elif not self._awaits_late_parts:
                return
            elif not self._changed.wait(_LATE_SECONDS):  # another thread may only be slow
                self._awaits_late_parts = False

    def _end(self) -> None:
        with self._changed:
            self._ended = True
            self._changed.notify_all()

    def _send(self, store: Store, key: str) -> None:
        part_bytes = _part_bytes(self._size)
        multipart = self._size > part_bytes
        try:
            data = self._in_order() if multipart else b"".join(self._in_order())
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

    def _in_order(self) -> Iterator[memoryview]:
        while self._sent < self._size:
            with self._changed:
                self._changed.wait_for(lambda: self._ended or self._sent in self._parts)
                data = self._parts.pop(self._sent, None)
                if data is None:
                    raise OSError(f"the upload was given up after {self._sent} of {self._size} bytes")
                self._sent += len(data)
                self._queued_bytes -= len(data)
                self._changed.notify_all()
            yield as_memoryview(data)


def _part_bytes(size: int) -> int:
    """Returns the size of the parts in which an object of `size` bytes is uploaded."""
    return max(_PART_BYTES, size // _MAX_PARTS)


def _client(scheme: str, bucket: str) -> Store:
    retries: RetryConfig = {
        "max_retries": RETRIES,
        "retry_timeout": datetime.timedelta(seconds=RETRY_SECONDS),
    }
    # Only an endpoint that the user has set can be plain HTTP.
    options: ClientConfig = {"allow_http": True, "timeout": "300s"}
    if scheme == "gs":
        return GCSStore(
            bucket, credential_provider=google_provider(), retry_config=retries, client_options=options
        )
    return S3Store(bucket, credential_provider=aws_provider(), retry_config=retries, client_options=options)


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


def _version(described: "ObjectMeta | PutResult") -> Version:
    fields = {"e_tag": described["e_tag"], "version": described["version"]}
    return {name: value for name, value in fields.items() if value is not None}


def _cause(error: Exception) -> str:
    """Returns obstore's message on one line, without its debug output."""
    message, _, _ = str(error).partition("\n\nDebug source")
    return " ".join(message.split())
