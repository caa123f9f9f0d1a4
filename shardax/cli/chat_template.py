"""Rendering a model's chat template.

It is a program from the checkpoint, so it runs in Jinja's sandbox, in a process with limits on time and memory.
"""

import contextlib
import datetime
import json
import resource
import subprocess
import sys
from collections.abc import Mapping
from typing import Any

import jinja2.ext
import jinja2.nodes
import jinja2.parser
import jinja2.sandbox

from shardax.aliases import Parsed
from shardax.errors import CheckpointError

SECONDS = 10
MEMORY_BYTES = 2 << 30
MAX_CHARACTERS = 1 << 24


def rendered(template: str, variables: Mapping[str, Parsed], name: str) -> str:
    """Returns the text that `template` makes of `variables`. Errors call it `name`."""
    job = json.dumps([template, dict(variables)])
    try:
        done = subprocess.run(
            [sys.executable, "-P", "-m", __name__],
            input=job,
            capture_output=True,
            text=True,
            timeout=SECONDS,
            check=False,
        )
    except subprocess.TimeoutExpired:
        cause = f"it ran for more than {SECONDS} seconds"
    else:
        if not done.returncode:
            return json.loads(done.stdout)
        cause = done.stderr.strip()[-500:].rstrip(".")
    raise CheckpointError(
        f"{name} cannot be applied: {cause}. Leave out --chat, and write the turns yourself."
    )


class _Generation(jinja2.ext.Extension):
    """`{% generation %}` only marks the assistant's text, for trainers."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: jinja2.parser.Parser) -> list[jinja2.nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _refuse(message: str) -> None:
    raise jinja2.TemplateError(message)


def _to_json(value: Parsed, ensure_ascii: bool = False, **options: Any) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _render(template: str, variables: Mapping[str, Parsed]) -> str:
    """Renders `template` with the options and functions that transformers gives it."""
    extensions = [_Generation, jinja2.ext.loopcontrols]
    sandbox = jinja2.sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=extensions
    )
    sandbox.filters["tojson"] = _to_json
    sandbox.globals["raise_exception"] = _refuse
    sandbox.globals["strftime_now"] = lambda format: datetime.datetime.now().strftime(format)
    text = sandbox.from_string(template).render(variables)
    if len(text) > MAX_CHARACTERS:
        _refuse(f"it makes {len(text):,} characters, and the limit is {MAX_CHARACTERS:,}")
    return text


if __name__ == "__main__":
    with contextlib.suppress(ValueError):  # macOS refuses this limit
        resource.setrlimit(resource.RLIMIT_AS, (MEMORY_BYTES, MEMORY_BYTES))
    try:
        print(json.dumps(_render(*json.load(sys.stdin))))
    except Exception as error:  # a template can raise anything
        sys.exit(f"{type(error).__name__}: {str(error)[:400]}")
