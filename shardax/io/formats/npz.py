"""NumPy's `.npz`: a zip archive with a `.npy` file for each array."""

import io
import tokenize

import ml_dtypes
import numpy as np

from shardax.io.files.file import Meter
from shardax.io.files.folder import Folder
from shardax.io.formats.header_stream import damage_named, each, shape_of, size_of
from shardax.io.formats.zip_members import SIGNATURE, ZipMember, members_of
from shardax.io.views import steps
from shardax.io.views.checkpoint import Entries, Extras
from shardax.io.views.view import Mapped, View

_LONGEST_HEADER = 12 + 10_000  # NumPy's own limit
_HEADER_READERS = {1: np.lib.format.read_array_header_1_0, 2: np.lib.format.read_array_header_2_0}


def matches(folder: Folder, only: str | None) -> bool:
    """Returns whether the file is a zip archive that starts with a `.npy` file."""
    if only is None:
        return False
    file = folder.file(only)
    start = file.peek(0, min(file.size, 4096))
    # A zip member's header has the length of its name at byte 26, and the name at byte 30.
    name_length = int.from_bytes(start[26:28], "little")
    name = start[30 : 30 + name_length]
    return start.startswith(SIGNATURE) and (name.endswith(b".npy") or only.endswith(".npz"))


def read(folder: Folder, only: str | None) -> Entries:
    """Returns each array of numbers, under its name in the archive."""
    file = folder.file(str(only))
    with damage_named(file.name, "an npz file"):
        members = {
            name.removesuffix(".npy"): member
            for name, member in members_of(file).items()
            if name.endswith(".npy")
        }
        found = each(lambda key: _array(key, members[key], folder.meter), list(members), file.remote)
    arrays = dict(zip(members, found, strict=True))
    views = {key: view for key, view in arrays.items() if isinstance(view, View)}
    unread = {key: kind for key, kind in arrays.items() if isinstance(kind, str)}
    return Entries(views, Extras(unread))


def _array(key: str, member: ZipMember, meter: Meter) -> View | str:
    """Returns the view of one array, or what kind of array it is instead."""
    header = io.BytesIO(member.head(_LONGEST_HEADER))
    version = np.lib.format.read_magic(header)[0]
    if version not in _HEADER_READERS:
        return f"in version {version} of .npy"
    try:
        shape, fortran_order, dtype = _HEADER_READERS[version](header)
    except (SyntaxError, tokenize.TokenError, RecursionError, MemoryError):
        raise ValueError(f"the header of {key!r} cannot be parsed") from None
    if dtype == np.dtype("V2"):  # all that NumPy writes of bfloat16, the one such type of that size
        dtype = np.dtype(ml_dtypes.bfloat16)
    elif dtype.kind not in "biufc":
        return "an array of pickled objects" if dtype.hasobject else f"an array of the dtype {dtype}"
    shape = shape_of(shape, f"the shape of {key!r}")
    size_of(shape, repr(key))  # raises if it overflows
    header_bytes = header.tell()
    if not member.deflated:  # the member's CRC covers the header too
        member.note_read([(0, np.frombuffer(header.getvalue()[:header_bytes], np.uint8))])
    stored_shape = shape[::-1] if fortran_order else shape
    view: View = member.tensor(key, stored_shape, dtype.newbyteorder("="), header_bytes, meter)
    if not dtype.isnative:
        view = Mapped(view, steps.byteswap(view.dtype))
    return view.T if fortran_order else view
