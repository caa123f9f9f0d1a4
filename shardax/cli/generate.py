"""`shardax generate`."""

from typing import Any

import click

import shardax as sx
from shardax.cli import options
from shardax.limits import MAX_TOKENS
from shardax.quant.formats import Format
from shardax.text import printable


def _checked_text(context: click.Context, parameter: click.Parameter, text: str | None) -> str | None:
    """Refuses an argument with undecodable bytes. Python keeps those as surrogates, which no tokenizer takes."""
    try:
        (text or "").encode()
    except UnicodeEncodeError as error:
        raise click.BadParameter(
            f"character {error.start + 1} is not UTF-8. Convert the text, as with iconv."
        ) from None
    return text


@click.command("generate")
@click.argument("source")
@click.argument("prompt", callback=_checked_text)
@click.option("--chat", is_flag=True, help="Ask PROMPT as a user's turn, through the model's chat template.")
@click.option(
    "--system", metavar="TEXT", callback=_checked_text, help="The system's turn. It implies --chat."
)
@click.option("--max-new-tokens", type=click.IntRange(1, MAX_TOKENS), default=64, show_default=True)
@click.option(
    "--temperature", type=click.FloatRange(0), default=0.0, help="0, the default, takes the likeliest token."
)
@click.option("--top-k", type=click.IntRange(1, MAX_TOKENS), help="Sample among this many tokens.")
@click.option(
    "--top-p",
    type=click.FloatRange(0, 1, min_open=True),
    help="Sample among tokens of this much probability.",
)
@click.option(
    "--min-p", type=click.FloatRange(0, 1), help="Sample among tokens this share as likely as the likeliest."
)
@click.option(
    "--repetition-penalty",
    type=click.FloatRange(0, min_open=True),
    default=1.0,
    help="Above 1, the tokens so far become less likely.",
)
@click.option("--seed", type=click.IntRange(0, 2**32 - 1), default=0, show_default=True)
@options.config
@options.dtype
@options.quantize
@options.ignore
@options.revision
@options.variant
@options.as_json
def command(
    source: str,
    prompt: str,
    chat: bool,
    system: str | None,
    seed: int,
    config: str | None,
    dtype: str | None,
    quantize: Format | None,
    ignore: tuple[str, ...],
    revision: str | None,
    variant: str | None,
    as_json: bool,
    **sampling: Any,
) -> None:
    """Continue PROMPT with a language model, or with --chat answer it.

    \b
    Example:
      shardax generate HuggingFaceTB/SmolLM2-135M-Instruct "What is the capital of France?" --chat --quantize 4bit
    """
    import jax

    from shardax.cli.prompts import Prompts
    from shardax.models.adapters.trainer_states import base_and_adapter

    chosen = options.model_options(config, None, dtype, quantize)
    checkpoint = sx.open(source, revision, variant=variant)
    base, adapter = base_and_adapter(checkpoint, ignore)
    plan = sx.models.plan(base, ignore=ignore, **chosen)
    prompts = Prompts(plan.checkpoint)
    chat = chat or system is not None
    tokenizer = prompts.tokenizer
    if chat:
        tokens, ends = prompts.chat(prompt, system)
    else:
        tokens = list(tokenizer.encode(prompt).ids)
        ends = []
    if not tokens:
        raise click.UsageError(f"PROMPT must make at least one token, but {prompt!r} makes none.")
    model = plan.load(options.shows_progress())
    if adapter is not None:
        model = sx.models.load_adapter(model, adapter)
    stops = [*model.origin.end_tokens, *ends]
    key = jax.random.key(seed) if sampling["temperature"] else None

    new_tokens: list[int] = []
    prompt_text = tokenizer.decode(tokens)
    printed = prompt_text
    for (token,) in sx.models.stream(model, [tokens], key=key, stop_tokens=stops, **sampling):
        if not (as_json or chat or new_tokens):  # only now, so that an error has its line to itself
            click.echo(prompt, nl=False)
        new_tokens.append(int(token))
        text = tokenizer.decode(tokens + new_tokens)
        if not as_json and not text.endswith("\ufffd"):  # a character may take several tokens
            click.echo(_for_terminal(text[len(printed) :]), nl=False)
            printed = text

    ended = new_tokens[-1] in stops
    if as_json:
        answer = {"prompt": prompt, "text": text[len(prompt_text) :], "tokens": new_tokens}
        options.print_json(answer | {"stop_reason": "stop" if ended else "length"})
        return
    click.echo()
    suggests_chat = ended and not chat and prompts.has_template
    click.echo(_stop_message(len(new_tokens), ended, suggests_chat), err=True)


def _for_terminal(text: str) -> str:
    """Escapes control characters, except newlines and tabs."""
    return "".join(character if character in "\n\t" else printable(character) for character in text)


def _stop_message(count: int, ended: bool, suggests_chat: bool) -> str:
    unit = "token" if count == 1 else "tokens"
    cause = "the model gave its end token" if ended else "that is --max-new-tokens"
    message = f"Stopped after {count} {unit}: {cause}."
    if suggests_chat:
        message += " It has a chat template, so try --chat."
    return message
