"""The arrays of an Orbax checkpoint, opened through TensorStore."""

import atexit
import contextlib
import functools
import math
import os
import posixpath
import re
import shutil
import tempfile
from collections.abc import Iterable, Iterator, Mapping

import numpy as np
import tensorstore as ts

from shardax.aliases import Parsed
from shardax.errors import CheckpointError, ShardaxError
from shardax.geometry.box import Box
from shardax.io.files.credentials import aws_region, delegated_google_credentials
from shardax.io.files.file import File, Meter
from shardax.io.files.folder import Folder
from shardax.io.formats.checksums import check_chunks
from shardax.io.transfer.view_tensor import ViewTensor
from shardax.io.views.tensors import ChunkedTensor
from shardax.io.views.view import View

PLAIN_NAME = re.compile(r"[\w/.:@+=,-]*", re.ASCII)
"""A path that means the same in a URL, a glob and JSON, into all of which Orbax puts it."""

_NODE_CACHE = {"cache_pool#ocdbt": {"total_bytes_limit": 100_000_000}, "file_io_concurrency": {"limit": 128}}


class StoredArray(ChunkedTensor):
    """One zarr array. Its `source` is a small file of the checkpoint, which is replaced along with it.

    Attributes:
        checksums: The checksums of its chunks, or None if the checkpoint has none.
    """

    __slots__ = ("checksums", "store", "subject")
    copies_made = 3  # as it is stored, decoded and staged

    def __init__(self, key: str, store: ts.TensorStore, source: File, meter: Meter, where: str) -> None:
        chunk = tuple(max(size or 1, 1) for size in store.chunk_layout.read_chunk.shape or ())
        super().__init__(key, store.shape, store.dtype.numpy_dtype, chunk, source, meter)
        self.store = store
        self.subject = f"{key} in {where}"
        self.checksums: str | None = None

    @property
    def file(self) -> None:
        return None

    @property
    def chunk_count(self) -> int:
        return math.prod(-(-size // step) for size, step in zip(self.shape, self.chunk, strict=True))

    def read_chunks(self, box: Box, out: np.ndarray) -> None:
        try:
            with damage_reported(self.subject):
                ts.array(out, copy=False, write=True).write(self.store[box.slices]).result()
            if self.checksums is not None:
                check_chunks(self, box, out, self.checksums, self.subject)
        finally:
            self.source.check_unchanged()


class DerivedArray(ViewTensor):
    """An array that is no zarr array of its own: it is in an old checkpoint's msgpack file, or in a padded buffer."""

    __slots__ = ("subject",)

    def __init__(self, key: str, view: View, subject: str) -> None:
        super().__init__(key, view)
        self.subject = subject


Array = StoredArray | DerivedArray


def opened(
    store: ts.KvStore, names: Iterable[str], metadata: Mapping[str, Parsed]
) -> dict[str, ts.TensorStore]:
    """Opens the arrays of the item in `store`, whose `_METADATA` holds `metadata`."""
    spec = {
        "driver": "zarr3" if metadata.get("use_zarr3") else "zarr",
        "recheck_cached_data": False,
        "recheck_cached_metadata": False,
        # Old releases of Orbax left out chunks of zeros. Elsewhere a missing chunk is damage.
        "fill_missing_data_reads": not metadata.get("store_array_data_equal_to_fill_value", False),
    }
    opening = {name: ts.open(spec, kvstore=store / folder_of(name), open=True, read=True) for name in names}
    return {name: future.result() for name, future in opening.items()}


def folder_of(name: str) -> str:
    """Returns what the keys of an array's chunks start with. Its name may end in a slash already."""
    return f"{name.removesuffix('/')}/"


def key_value_store(folder: Folder, subfolder: str, ocdbt: bool) -> ts.KvStore:
    """Opens the keys of the item in a `subfolder`, or in `folder` itself."""
    spec = _store_at(posixpath.join(folder.name, subfolder), "")
    if not subfolder and (staged := folder.staged()):
        layers = [{"base": _store_at(folder.name, place), "exact": name} for name, place in staged.items()]
        spec = {"driver": "kvstack", "layers": [{"base": spec}, *layers]}
    if ocdbt:
        spec = {"driver": "ocdbt", "base": spec, "cache_pool": "cache_pool#ocdbt"}
    return ts.KvStore.open(spec, context=ts.Context(_NODE_CACHE)).result()


def plain_path(path: str) -> str:
    """Returns a local folder's real path, or that of a link to it if Orbax or TensorStore would misread the name."""
    path = os.path.realpath(path)
    return path if PLAIN_NAME.fullmatch(path) else _link_to(path)


def check_credentials(url: str) -> None:
    """Raises if TensorStore would look for credentials of a kind that it does not take."""
    if url.startswith("gs://") and (kind := delegated_google_credentials()):
        raise CheckpointError(
            f"Orbax cannot reach {url} with Google credentials of the type {kind!r}. Use a service account's key, "
            "your own login or the machine's account, or copy the checkpoint to a disk."
        )


@functools.cache
def _link_to(path: str) -> str:
    """Returns a link with a plain name. It lasts as long as the process, since arrays are read long after opening."""
    scratch = tempfile.mkdtemp(prefix="shardax-")
    atexit.register(shutil.rmtree, scratch, ignore_errors=True)
    os.symlink(path, f"{scratch}/checkpoint")
    return f"{scratch}/checkpoint"


def _store_at(url: str, name: str) -> dict[str, Parsed]:
    """Returns TensorStore's spec for the keys under `name` in the folder at `url`."""
    scheme, remote, rest = url.rstrip("/").partition("://")
    if not remote:
        return {"driver": "file", "path": f"{plain_path(url)}/{name}"}
    check_credentials(url)
    bucket, _, path = rest.partition("/")
    driver = "gcs" if scheme == "gs" else scheme
    spec = {"driver": driver, "bucket": bucket}
    if scheme == "s3":
        settings = {"endpoint": os.environ.get("AWS_ENDPOINT_URL"), "aws_region": aws_region()}
        spec |= {setting: value for setting, value in settings.items() if value}
    return spec | {"path": f"{path}/{name}".lstrip("/")}


@contextlib.contextmanager
def damage_reported(subject: object) -> Iterator[None]:
    """Turns what JSON and TensorStore raise about stored data into a `CheckpointError`."""
    try:
        yield
    except ShardaxError:
        raise
    except (ValueError, KeyError, TypeError, AttributeError, OSError) as error:
        raise CheckpointError(
            f"{subject} is damaged or incomplete ({type(error).__name__}: {cause_of(error)}). Copy it again, or "
            "restore an earlier checkpoint."
        ) from error


def cause_of(error: Exception) -> str:
    """Returns the error's message without the whole spec that TensorStore appends."""
    return str(error).partition(" [")[0] or repr(error)
