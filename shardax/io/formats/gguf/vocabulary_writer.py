"""A tokenizer's files as GGUF metadata: the inverse of `vocabulary`."""

import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path

import gguf

from shardax.aliases import Parsed
from shardax.errors import ExportError
from shardax.io.files.json_text import parse_json
from shardax.io.formats.gguf.vocabulary import WITH_SINGLE_DIGITS, WORDS

_SPECIAL_TOKEN_FILES = (
    "tokenizer.json",
    "tokenizer_config.json",
    "chat_template.jinja",
    "chat_template.json",
)
# The text-only sizes of Gemma 3 share the others' tokenizer, but have no row for this token.
_GEMMAS_IMAGE_TOKEN = "<image_soft_token>"


def add_tokenizer(writer: gguf.GGUFWriter, files: Mapping[str, bytes], config: bytes, size: int) -> None:
    """Adds the tokenizer in `files`, filled up to `size` tokens. `config` is the model's config.json."""
    tokenizer = parse_json(files["tokenizer.json"], "tokenizer.json")
    model = tokenizer.get("model") or {}
    if model.get("type") != "BPE":
        raise ExportError(f"GGUF is written with a BPE tokenizer, but this model's is {model.get('type')!r}.")
    is_sentence_piece = bool(model.get("byte_fallback"))
    if not is_sentence_piece and not model.get("merges"):
        raise ExportError(
            "The model's tokenizer has no merges, and llama.cpp reads none without. Save the model as safetensors."
        )
    tokens, types = _tokens(tokenizer, size)
    writer.add_tokenizer_model("llama" if is_sentence_piece else "gpt2")
    writer.add_tokenizer_pre("default" if is_sentence_piece else _pre_tokenizer_name(tokenizer))
    writer.add_token_list(tokens)
    writer.add_token_types(types)
    if is_sentence_piece:
        writer.add_token_scores(_scores(model, tokens))
        writer.add_add_space_prefix(any(map(_prepends_space, _steps(tokenizer))))
    with tempfile.TemporaryDirectory() as folder:
        for name in files.keys() & set(_SPECIAL_TOKEN_FILES):
            Path(folder, name).write_text(files[name].decode("utf-8-sig"), encoding="utf-8")
        Path(folder, "config.json").write_bytes(config)
        special = gguf.SpecialVocab(folder, load_merges=not is_sentence_piece, n_vocab=size)
    special.add_special_token.clear()  # the caller asks the tokenizer itself what it adds
    special.add_to_gguf(writer, quiet=True)


def _tokens(tokenizer: Mapping[str, Parsed], size: int) -> tuple[list[str], list[int]]:
    """Returns each id's token and its type."""
    model = tokenizer["model"]
    known = {number: (token, gguf.TokenType.NORMAL) for token, number in model["vocab"].items()}
    if model.get("byte_fallback"):
        for byte in range(256):
            token = f"<0x{byte:02X}>"
            if token in model["vocab"]:
                known[model["vocab"][token]] = (token, gguf.TokenType.BYTE)
    for added in tokenizer.get("added_tokens") or ():
        if _is_run_of_spaces(added, model):
            continue
        if added["content"] == _GEMMAS_IMAGE_TOKEN and added["id"] >= size:
            continue
        kind = gguf.TokenType.CONTROL if added.get("special") else gguf.TokenType.USER_DEFINED
        known[added["id"]] = (added["content"], kind)
    if model.get("byte_fallback") and model.get("unk_token") in model["vocab"]:
        known[model["vocab"][model["unk_token"]]] = (model["unk_token"], gguf.TokenType.UNKNOWN)
    if max(known, default=0) >= size:
        raise ExportError(
            f"The tokenizer has the id {max(known)}, but the embedding has {size} rows, and llama.cpp needs one "
            "for each token. Resize the vocabulary first."
        )
    listed = [known.get(number, (f"[PAD{number}]", gguf.TokenType.UNUSED)) for number in range(size)]
    return [token for token, _ in listed], [int(kind) for _, kind in listed]


def _is_run_of_spaces(added: Mapping[str, Parsed], model: Mapping[str, Parsed]) -> bool:
    """Returns whether an added token is a piece that merges make of spaces, as Gemma's are.

    It must stay an ordinary piece, as llama.cpp prints an added token as it is spelt.
    """
    is_piece = model.get("byte_fallback") and added["content"] in model["vocab"]
    return bool(is_piece) and not added.get("special") and set(added["content"]) == {"▁"}


def _scores(model: Mapping[str, Parsed], tokens: list[str]) -> list[float]:
    """Returns each token's score. SentencePiece makes the best piece first, and BPE that of the earliest merge."""
    ranks: dict[str, int] = {}
    for merge in model["merges"]:
        halves = merge.split(" ") if isinstance(merge, str) else merge
        ranks.setdefault("".join(halves), len(ranks))
    return [-float(ranks.get(token, len(ranks))) for token in tokens]


def _pre_tokenizer_name(tokenizer: Mapping[str, Parsed]) -> str:
    """Returns llama.cpp's name for the way in which the tokenizer cuts text into words."""
    steps = list(_steps(tokenizer))
    patterns = [step["pattern"].get("Regex") for step in steps if step["type"] == "Split"]
    has_single_digits = any(step["type"] == "Digits" for step in steps)
    for kind, pattern in WORDS.items():
        expected = [pattern] if pattern else []
        if patterns == expected and has_single_digits == (kind in WITH_SINGLE_DIGITS):
            return kind
    raise ExportError(
        f"The tokenizer cuts text into words by {patterns}, which is none of the ways that GGUF is written with: "
        f"{', '.join(WORDS)}. Save the model as safetensors, and convert that with llama.cpp's script."
    )


def _steps(tokenizer: Mapping[str, Parsed]) -> Iterator[Mapping[str, Parsed]]:
    """Yields the steps of the normalizer and of the pre-tokenizer."""
    for name in ("normalizer", "pre_tokenizer"):
        if step := tokenizer.get(name):
            yield from step.get("normalizers") or step.get("pretokenizers") or [step]


def _prepends_space(step: Mapping[str, Parsed]) -> bool:
    if step["type"] == "Metaspace":
        return step.get("prepend_scheme") != "never"
    return step["type"] == "Prepend"
