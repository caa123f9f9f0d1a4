"""`shardax generate`."""

import json
from typing import Any

import click

import shardax as sx
from shardax.cli import options
from shardax.errors import CheckpointError
from shardax.io.files.json_text import parse_json
from shardax.io.formats import side_files
from shardax.limits import MAX_TOKENS
from shardax.quant.formats import Format
from shardax.text import printable


@click.command("generate")
@click.argument("source")
@click.argument("prompt")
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
    """Continue PROMPT with a language model. No chat template is applied.

    \b
    Example:
      shardax generate HuggingFaceTB/SmolLM2-135M-Instruct "The capital of France is" --quantize 4bit
    """
    import jax

    chosen = options.model_options(config, None, dtype, quantize)
    plan = sx.models.plan(sx.open(source, revision, variant=variant), ignore=ignore, **chosen)
    tokenizer = _tokenizer(plan.checkpoint)
    tokens = list(tokenizer.encode(prompt).ids)
    model = plan.load(options.shows_progress())
    key = jax.random.key(seed) if sampling["temperature"] else None
    new_tokens: list[int] = []
    before = printed = tokenizer.decode(tokens)
    if not as_json:
        click.echo(prompt, nl=False)
    for (token,) in sx.models.stream(model, [tokens], key=key, **sampling):
        new_tokens.append(int(token))
        text = tokenizer.decode(tokens + new_tokens)
        if not as_json and not text.endswith("\ufffd"):  # a character may take several tokens
            click.echo("".join(c if c in "\n\t" else printable(c) for c in text[len(printed) :]), nl=False)
            printed = text
    if as_json:
        options.print_json({"prompt": prompt, "text": text[len(before) :], "tokens": new_tokens})
    else:
        click.echo()


def _tokenizer(checkpoint: "sx.Checkpoint") -> Any:
    import tokenizers

    data, path = side_files.of(checkpoint).get("tokenizer.json"), f"tokenizer.json of {checkpoint.name}"
    if data is None:
        raise CheckpointError(f"{checkpoint.name} has no tokenizer.json, which turns the prompt into tokens.")
    # Trainers leave their truncation and padding in the file. transformers switches them off too.
    described = parse_json(data, path) | {"truncation": None, "padding": None}
    try:
        tokenizer = tokenizers.Tokenizer.from_str(json.dumps(described))
        return (
            tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer
        )  # before 1.0 it encodes itself
    except Exception as error:  # older versions raise no narrower type
        raise CheckpointError(f"{path} cannot be read as a tokenizer: {error}") from error
