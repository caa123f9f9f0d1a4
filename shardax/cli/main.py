"""The command group, and how errors and warnings reach the terminal."""

import warnings

import click

from shardax.cli import convert, diff, doctor, fit, generate, inspect, plan, quality
from shardax.errors import ShardaxError
from shardax.text import printable

FAILED = 2  # `diff` and `doctor` exit with 1 for what they find


class _Commands(click.Group):
    """Prints each warning and error as one line, without a traceback."""

    def invoke(self, context: click.Context) -> object:
        try:
            with warnings.catch_warnings():
                warnings.showwarning = lambda message, *_, **__: _say("warning", message)
                return super().invoke(context)
        except BrokenPipeError:
            raise  # click ends quietly when the reader has left
        except click.UsageError as error:
            _say("error", f"{error.format_message()} See `{(error.ctx or context).command_path} --help`.")
        except (ShardaxError, OSError) as error:
            first, *others = getattr(error, "problems", [error])
            more = f" (and {len(others)} more problems)" if others else ""
            _say("error", f"{first}{more}")
        raise click.exceptions.Exit(FAILED)


def _say(kind: str, message: object) -> None:
    click.echo(f"{kind}: {printable(' '.join(str(message).splitlines()))}", err=True)


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="shardax")
def main() -> None:
    """Look at, plan, convert, compare and run checkpoints.

    A SOURCE is a name on the Hugging Face Hub, or a file or folder of safetensors, Orbax, PyTorch, DeepSpeed,
    GGUF, npz, Flax's msgpack or rank records.

    \b
    Example:
      shardax inspect HuggingFaceTB/SmolLM2-135M-Instruct
    """


for module in (inspect, plan, fit, convert, diff, quality, generate, doctor):
    main.add_command(module.command)
