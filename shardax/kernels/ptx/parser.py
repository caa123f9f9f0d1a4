"""Reading PTX: a thread program, or a whole module with one entry."""

import functools
import re
from typing import NamedTuple

_NOISE = re.compile(r"//.*|^\s*\.(?:loc|file)\b.*", re.MULTILINE)
_STATEMENT = re.compile(r"[\s{}]*(?:([$\w]+):(?!:)|([^;]*);)")
_INSTRUCTION = re.compile(r"(?:@(\S+)\s+)?([\w.:]+)\s*(.*)", re.DOTALL)
_OPERAND = re.compile(r"\{[^}]*\}|[^,\s][^,]*")


class Instruction(NamedTuple):
    """`@guard name.modifiers operands`. The last modifier is usually the type."""

    guard: str | None
    name: str
    modifiers: tuple[str, ...]
    operands: tuple[str, ...]
    text: str


class Listing(NamedTuple):
    """The instructions, where each label stands among them, and the names of an entry's parameters."""

    instructions: list[Instruction]
    labels: dict[str, int]
    parameters: list[str]


@functools.lru_cache(maxsize=16)
def parse(text: str) -> Listing:
    """Returns the listing of `text`. Declarations are passed over, and so are scopes."""
    code, _, _ = _NOISE.sub("", text).partition(".section")
    head, _, body = code.partition("{")
    listing = Listing([], {}, re.findall(r"\.param\b.*\s(\w+_param_\d+)", head))
    for label, statement in _STATEMENT.findall(body):
        if label:
            listing.labels[label] = len(listing.instructions)
            continue
        match = _INSTRUCTION.fullmatch(statement.strip())
        if match is None or statement.startswith("."):
            continue
        guard, opcode, operand_text = match.groups()
        name, *modifiers = opcode.split(".")
        operands = tuple(operand.strip() for operand in _OPERAND.findall(operand_text))
        listing.instructions.append(Instruction(guard, name, tuple(modifiers), operands, match[0]))
    return listing


def elements(vector: str) -> list[str]:
    """Returns the registers of `{a, b}`, or of a lone `a`."""
    return [name.strip() for name in vector.strip("{}").split(",")]
