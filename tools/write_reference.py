"""Writes docs/reference.md from the docstrings of the public names. A test holds the page to what this gives."""

import inspect
import re
import textwrap
from pathlib import Path

import shardax as sx
from shardax.quant.formats import Format

PAGE = Path(__file__).parent.parent / "docs/reference.md"
OPENING = """# Reference

These are all the public names, as in `import shardax as sx`. `make reference` writes this page from their docstrings.
"""


def public_names():
    """Returns the public objects by their names, for the package and for each of its public modules."""
    top = {f"sx.{name}": getattr(sx, name) for name in sorted(sx.__all__, key=str.lower)}
    sections = {"sx": {name: value for name, value in top.items() if not inspect.ismodule(value)}}
    for prefix, module in top.items():
        if inspect.ismodule(module):
            own = [
                name
                for name, value in vars(module).items()
                if _is_defined_in(value, module) and name[0] != "_"
            ]
            names = sorted(getattr(module, "__all__", own), key=str.lower)
            sections[prefix] = {f"{prefix}.{name}": getattr(module, name) for name in names}
    return sections


def _is_defined_in(value, module):
    return getattr(value, "__module__", None) == module.__name__


def signature(value):
    """Returns the parameters with their defaults, and without types, which each version of Python writes otherwise."""
    written = inspect.unwrap(value.__init__) if inspect.isclass(value) else value
    if not getattr(written, "__module__", "").startswith("shardax"):
        return ""
    parameters = [
        parameter.replace(annotation=parameter.empty, default=_default(parameter))
        for parameter in inspect.signature(written).parameters.values()
        if parameter.name != "self"
    ]
    return str(inspect.Signature(parameters))


class _Text(str):
    __repr__ = str.__str__


def _default(parameter):
    if parameter.default is parameter.empty:
        return parameter.empty
    text = getattr(parameter.default, "__name__", repr(parameter.default))
    return _Text("..." if "<" in text or len(text) > 40 else text)


def as_markdown(docstring):
    """Returns a docstring with its lists of arguments as lists, and its examples as code."""
    blocks = []
    for block in docstring.split("\n\n"):
        head, _, body = block.partition("\n")
        if head in ("Args:", "Attributes:", "Raises:"):
            items = [" ".join(item.split()) for item in re.split(r"\n(?=\S)", textwrap.dedent(body))]
            write = _error_line if head == "Raises:" else _argument_line
            blocks.append("\n".join(f"- {write(item)}" for item in items))
        elif head == "Returns:":
            blocks.append(f"It returns {_uncapitalized(' '.join(body.split()))}")
        elif block.startswith(("    ", ">>>")) or head == "Example:":
            code = textwrap.dedent(body if head == "Example:" else block)
            blocks.append(f"```python notest\n{code}\n```")
        else:
            blocks.append(block)
    return "\n\n".join(blocks).replace("\n```\n\n```python notest", "\n")


def _argument_line(item):
    return re.sub(r"^([\w*]+): ", r"`\1`: ", item)


def _error_line(item):
    error, _, condition = item.partition(": ")
    return f"Raises `{error}` {_uncapitalized(condition)}"


def _uncapitalized(text):
    return text[0].lower() + text[1:]


def members(cls, base):
    """Returns a line for each documented method and property that shardax gives the class, beyond those of `base`."""
    lines = {}
    for owner in cls.__mro__:
        if not owner.__module__.startswith("shardax") or (base and issubclass(base, owner)):
            continue
        for name, member in vars(owner).items():
            function = (
                getattr(member, "fget", None) or getattr(member, "func", None) or getattr(cls, name, None)
            )
            if name[0] != "_" and inspect.isfunction(function) and function.__doc__:
                call = signature(function) if callable(getattr(cls, name)) else ""
                summary = " ".join(inspect.getdoc(function).partition("\n\n")[0].split())
                lines.setdefault(name, f"- `.{name}{call}`: {summary}")
    return "\n".join(lines.values())


def class_details(cls, names):
    """Returns the paragraphs after a class's docstring: its nearest base among the public `names`, and its members."""
    base = next((owner for owner in cls.__mro__[1:] if owner in names), None)
    paragraphs = []
    if base:
        paragraphs.append(f"It is a subclass of `{names[base]}`.")
    if lines := members(cls, base):
        paragraphs.append(lines)
    return paragraphs


def page():
    sections = public_names()
    class_names = {}
    for names in sections.values():
        class_names |= {value: name for name, value in names.items() if inspect.isclass(value)}
    parts = [OPENING.rstrip()]
    for section, names in sections.items():
        parts.append(f"## {section}")
        for name, value in names.items():
            parts.append(f"### `{name}{signature(value)}`")
            parts.append(as_markdown(inspect.getdoc(value)))
            if inspect.isclass(value) and not issubclass(value, Format):
                parts += class_details(value, class_names)
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page(), "utf-8")
