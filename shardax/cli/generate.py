"""`shardax generate`."""

from typing import Any

import click

import shardax as sx
from shardax.cli import options
from shardax.errors import CheckpointError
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
@options.revision
@options.as_json
def command(
    source: str,
    prompt: str,
    seed: int,
    config: str | None,
    dtype: str | None,
    quantize: Format | None,
    revision: str | None,
    as_json: bool,
    **sampling: Any,
) -> None:
    """Continue PROMPT with a language model. No chat template is applied.

    \b
    Example:
      shardax generate HuggingFaceTB/SmolLM2-135M-Instruct "The capital of France is" --quantize 4bit
    """
    import jax

    checkpoint = sx.open(source, revision)
    tokenizer = _tokenizer(checkpoint)
    tokens = list(tokenizer.encode(prompt).ids)
    chosen = options.model_options(config, None, dtype, quantize)
    model = sx.load_pretrained(checkpoint, progress=options.shows_progress(), **chosen)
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

    path = checkpoint.side_file("tokenizer.json")
    if path is None:
        raise CheckpointError(f"{checkpoint.name} has no tokenizer.json, which turns the prompt into tokens.")
    try:
        tokenizer = tokenizers.Tokenizer.from_str(path.read_text(encoding="utf-8-sig"))
        return (
            tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer
        )  # before 1.0 it encodes itself
    except Exception as error:  # older versions raise no narrower type
        raise CheckpointError(f"{path} cannot be read as a tokenizer: {error}") from error
