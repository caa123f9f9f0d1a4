"""Reading a pickle as plain data: what it would import, call or build is only written down.

The standard unpickler will not do even with `find_class` overridden. A few bytes can make it allocate
gigabytes for its memo, or hash a tuple that is nested until the process hangs or crashes.
"""

import pickle
import struct
from typing import TypeVar

from shardax.aliases import Parsed

_HIGHEST_PROTOCOL = 5
_LONGEST_KEY = 8  # of a tuple that is a dict's key
_PLAIN_KEYS = (str, int, bytes, float, bool, type(None))


class Inert:
    """A class or function by its dotted `name`, or with `arguments` the object that calling it would give.

    Attributes:
        state: What `__setstate__` would get: mostly the object's attributes.
        entries: What was stored into it, as into a dict or a list.
    """

    __slots__ = ("arguments", "entries", "name", "state")

    def __init__(self, name: str, arguments: tuple[Parsed, ...] | None = None) -> None:
        self.name = name
        self.arguments = arguments
        self.state: Parsed = None
        self.entries: dict[Parsed, Parsed] | None = None

    def __repr__(self) -> str:
        return self.name[:80]


PERSISTENT = "<persistent id>"
"""The name of an object that the pickle refers to by an id, which is its one argument."""


Value = TypeVar("Value")


def _table(**by_name: Value) -> dict[int, Value]:
    """Returns the values by the byte of each opcode, given its name in `pickle`."""
    return {getattr(pickle, name)[0]: value for name, value in by_name.items()}


_BYTE = struct.Struct("B")
_WORD = struct.Struct("<I")
_LONG = struct.Struct("<Q")
_NUMBERS = _table(BININT=struct.Struct("<i"), BININT2=struct.Struct("<H"), BINFLOAT=struct.Struct(">d"))
_CONSTANTS = _table(NONE=None, NEWTRUE=True, NEWFALSE=False, EMPTY_TUPLE=())
_EMPTY = _table(EMPTY_LIST=list, EMPTY_SET=list, EMPTY_DICT=dict)
_SHORT_TUPLES = _table(TUPLE1=1, TUPLE2=2, TUPLE3=3)
_PUTS = _table(BINPUT=_BYTE, LONG_BINPUT=_WORD)
_GETS = _table(BINGET=_BYTE, LONG_BINGET=_WORD)
_TEXTS = _table(
    SHORT_BINUNICODE=_BYTE, BINUNICODE=_WORD, BINUNICODE8=_LONG, SHORT_BINSTRING=_BYTE, BINSTRING=_WORD
)
_BYTES = _table(SHORT_BINBYTES=_BYTE, BINBYTES=_WORD, BINBYTES8=_LONG, BYTEARRAY8=_LONG)
_INTEGERS = _table(LONG1=_BYTE, LONG4=_WORD)
_SIZED = _TEXTS | _BYTES | _INTEGERS
_CALLS = _table(REDUCE=2, NEWOBJ=2, NEWOBJ_EX=3)  # how many operands each takes
_MARKED = _table(TUPLE=0, FROZENSET=0, SETITEMS=0, APPENDS=0, ADDITEMS=0, POP_MARK=0)
_MEMOIZE = ord(pickle.MEMOIZE)
_BINGET = ord(pickle.BINGET)
_BININT1 = ord(pickle.BININT1)
_MARK = ord(pickle.MARK)
_BUILD = ord(pickle.BUILD)
_STOP = ord(pickle.STOP)


def unpickled(data: bytes, at: int = 0) -> tuple[Parsed, int]:
    """Returns the object pickled from byte `at` on, and where it ends. Raises `EOFError` if `data` ends first."""
    stack: list[Parsed] = []
    marked: list[list[Parsed]] = []
    memo: dict[int, Parsed] = {}
    try:
        while True:  # the commonest opcodes come first: the metadata of a large run has millions
            code = data[at]
            at += 1
            if code == _MEMOIZE:
                memo[len(memo)] = stack[-1]
            elif code == _BINGET:
                stack.append(memo[data[at]])
                at += 1
            elif code == _BININT1:
                stack.append(data[at])
                at += 1
            elif code in _PUTS:
                memo[_PUTS[code].unpack_from(data, at)[0]] = stack[-1]
                at += _PUTS[code].size
            elif code in _SHORT_TUPLES:
                count = _SHORT_TUPLES[code]
                stack[-count:] = (tuple(stack[-count:]),)
            elif code in _GETS:
                stack.append(memo[_GETS[code].unpack_from(data, at)[0]])
                at += _GETS[code].size
            elif code in _CALLS:
                if _CALLS[code] == 3:
                    stack.pop()  # the keyword arguments
                arguments = stack.pop()
                function = stack[-1]
                if type(arguments) is not tuple or type(function) is not Inert:
                    raise ValueError(f"its pickle calls what is no function, at byte {at}")
                stack[-1] = Inert(function.name, arguments)
            elif code in _CONSTANTS:
                stack.append(_CONSTANTS[code])
            elif code in _NUMBERS:
                stack.append(_NUMBERS[code].unpack_from(data, at)[0])
                at += _NUMBERS[code].size
            elif code == _MARK:
                marked.append(stack)
                stack = []
            elif code in _MARKED:
                items = stack
                stack = marked.pop()
                _take_marked(bytes((code,)), items, stack)
            elif code in _EMPTY:
                stack.append(_EMPTY[code]())
            elif code == _BUILD:
                state = stack.pop()
                stack[-1].state = state
            elif code in _SIZED:
                start = at + _SIZED[code].size
                at = start + _SIZED[code].unpack_from(data, at)[0]
                stack.append(_sized(code, data[start:at]))
            elif code == _STOP:
                return stack.pop(), at
            else:
                at = _run_rare(bytes((code,)), data, at, stack)
    except (LookupError, AttributeError, struct.error) as error:
        if at >= len(data) or isinstance(error, struct.error):
            raise EOFError(f"its pickle is cut off after {len(data)} bytes") from None
        raise ValueError(f"its pickle makes no sense at byte {at}") from None


def _sized(code: int, data: bytes) -> Parsed:
    """Returns the string, bytes or integer that follows an opcode and its length."""
    if code in _TEXTS:
        return data.decode(errors="replace")
    if code in _BYTES:
        return data
    # Longer integers are no sizes, and could be chosen to share one hash.
    return int.from_bytes(data, "little", signed=True) if len(data) <= 8 else Inert("int", (data,))


def _take_marked(code: bytes, items: list[Parsed], stack: list[Parsed]) -> None:
    """Runs an opcode that takes all `items` since the last mark."""
    if code in (pickle.TUPLE, pickle.FROZENSET):
        stack.append(tuple(items))
    elif code == pickle.SETITEMS:
        _entries(stack[-1]).update(zip(map(as_key, items[::2]), items[1::2], strict=True))
    elif code == pickle.POP_MARK:
        return
    elif type(stack[-1]) is list:
        stack[-1] += items
    else:
        entries = _entries(stack[-1])
        entries.update(enumerate(items, len(entries)))


def _run_rare(code: bytes, data: bytes, at: int, stack: list[Parsed]) -> int:
    """Runs one of the other opcodes, and returns where the next one is."""
    if code == pickle.GLOBAL:
        middle = data.find(b"\n", at)
        end = data.find(b"\n", middle + 1)
        if middle < 0 or end < 0:
            raise EOFError(f"its pickle is cut off after {len(data)} bytes")
        stack.append(Inert(data[at:end].decode(errors="replace").replace("\n", ".")))
        return end + 1
    if code == pickle.FRAME:
        return at + 8
    if code == pickle.PROTO and data[at] <= _HIGHEST_PROTOCOL:
        return at + 1
    if code == pickle.STACK_GLOBAL:
        name = stack.pop()
        module = stack.pop()
        are_texts = type(name) is str and type(module) is str
        stack.append(Inert(f"{module[:200]}.{name[:200]}" if are_texts else ""))
    elif code == pickle.BINPERSID:
        stack[-1] = Inert(PERSISTENT, (stack[-1],))
    elif code == pickle.SETITEM:
        _take_marked(pickle.SETITEMS, [stack.pop(-2), stack.pop()], stack)
    elif code == pickle.APPEND:
        _take_marked(pickle.APPENDS, [stack.pop()], stack)
    elif code == pickle.POP:
        stack.pop()
    else:
        raise ValueError(
            f"its pickle has the opcode {code!r} at byte {at}, which protocols 2 to 5 do not write"
        )
    return at


def _entries(target: Parsed) -> dict[Parsed, Parsed]:
    if type(target) is dict:
        return target
    if target.entries is None:
        target.entries = {}
    return target.entries


def as_key(key: Parsed) -> Parsed:
    """Returns `key`, unless hashing it could take long or fail."""
    if type(key) in _PLAIN_KEYS or type(key) is Inert:
        return key
    if type(key) is tuple and len(key) <= _LONGEST_KEY and all(type(part) in _PLAIN_KEYS for part in key):
        return key
    return Inert("key", (key,))
