"""The tokenizer in a GGUF file's metadata, as the files that transformers and tokenizers read."""

import json
from collections.abc import Mapping, Sequence

from shardax.aliases import Parsed

_PREFIX = "tokenizer.ggml."

# The types of tokens.
_NORMAL = 1
_UNKNOWN = 2
_CONTROL = 3
_USER_DEFINED = 4

_LONGEST_PIECE = 512

_CONTRACTIONS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_LLAMA3 = _CONTRACTIONS + "|" + _LEAD + r"\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|" + _SPACES
_QWEN2 = _LLAMA3.replace("{1,3}", "")
_QWEN35 = _QWEN2.replace(r"\p{L}+", r"[\p{L}\p{M}]+").replace(r"\s\p{L}", r"\s\p{L}\p{M}")
_TEKKEN = (
    f"{_LEAD}{_UPPER}*{_LOWER}+|{_LEAD}{_UPPER}+{_LOWER}*|" + r"\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|" + _SPACES
)
_O200K = (
    f"{_LEAD}{_UPPER}*{_LOWER}+{_CONTRACTIONS}?|{_LEAD}{_UPPER}+{_LOWER}*{_CONTRACTIONS}?|"
    + r"\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|"
    + _SPACES
)
WITH_SINGLE_DIGITS = ("smollm", "refact")
# The pattern that cuts text into words, for each pre-tokenizer that llama.cpp names. None is GPT-2's own.
WORDS: dict[str, str | None] = {
    **dict.fromkeys(("gpt-2", *WITH_SINGLE_DIGITS)),
    **dict.fromkeys(("llama-bpe", "llama3", "llama-v3"), _LLAMA3),
    **dict.fromkeys(("qwen2", "deepseek-r1-qwen"), _QWEN2),
    "qwen35": _QWEN35,
    "tekken": _TEKKEN,
    "gpt-4o": _O200K,
}


def tokenizer_files(metadata: Mapping[str, Parsed]) -> dict[str, bytes] | None:
    """Returns tokenizer.json, its config and the chat template, or None if the tokenizer is of an unknown kind."""
    settings = {
        key.removeprefix(_PREFIX): value for key, value in metadata.items() if key.startswith(_PREFIX)
    }
    model = str(settings.get("model"))
    pre_tokenizer = str(settings.get("pre"))
    is_sentence_piece = model == "llama"
    is_byte_level = model == "gpt2" and pre_tokenizer in WORDS
    if "tokens" not in settings or not (is_sentence_piece or is_byte_level):
        return None
    tokens = settings["tokens"]
    if not isinstance(tokens, list) or not all(type(token) is str for token in tokens):
        raise ValueError("its tokens are not strings")
    types = settings["token_type"].tolist() if "token_type" in settings else [_NORMAL] * len(tokens)
    special = _special_tokens(settings)
    vocabulary = {
        token: index for index, token in reversed(list(enumerate(tokens)))
    }  # a repeat keeps its first id

    if is_sentence_piece:
        tokenizer = _sentence_pieces(settings, types, vocabulary)
    else:
        tokenizer = _byte_level(settings, pre_tokenizer, vocabulary)
    added = _added_tokens(tokens, types, vocabulary)
    tokenizer |= {"version": "1.0", "truncation": None, "padding": None, "added_tokens": added}

    usually_adds_bos = is_sentence_piece or WORDS[pre_tokenizer] in (_LLAMA3, _TEKKEN)
    first = []
    last = []
    if settings.get("add_bos_token", usually_adds_bos) and "bos_token" in special:
        first.append(special["bos_token"])
    if settings.get("add_eos_token") and "eos_token" in special:
        last.append(special["eos_token"])
    tokenizer["post_processor"] = _post_processor(first, last, vocabulary)

    config = {"tokenizer_class": "PreTrainedTokenizerFast", **special}
    files = {
        "tokenizer.json": json.dumps(tokenizer, ensure_ascii=False),
        "tokenizer_config.json": json.dumps(config, indent=2),
    }
    template = metadata.get("tokenizer.chat_template")
    if isinstance(template, str):
        files["chat_template.jinja"] = template
    return {name: text.encode() for name, text in files.items()}


def _special_tokens(settings: Mapping[str, Parsed]) -> dict[str, str]:
    """Returns the text of each special token, under the name that transformers gives it."""
    tokens = settings["tokens"]
    special = {}
    for role, gguf_role in {"bos": "bos", "eos": "eos", "unk": "unknown", "pad": "padding"}.items():
        index = settings.get(f"{gguf_role}_token_id", -1)
        if 0 <= index < len(tokens):
            special[f"{role}_token"] = tokens[index]
    return special


def _added_tokens(tokens: Sequence[str], types: Sequence[int], vocabulary: Mapping[str, int]) -> list[object]:
    """Returns the tokens that are matched whole, before text is cut into words."""
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    added: list[object] = []
    for index, (token, kind) in enumerate(zip(tokens, types, strict=True)):
        if kind in (_UNKNOWN, _CONTROL, _USER_DEFINED) and vocabulary[token] == index:
            added.append({"id": index, "content": token, "special": kind != _USER_DEFINED, **flags})
    return added


def _byte_level(
    settings: Mapping[str, Parsed], pre_tokenizer: str, vocabulary: Mapping[str, int]
) -> dict[str, object]:
    """Returns the parts of a tokenizer.json for a byte-level BPE."""
    pattern = WORDS[pre_tokenizer]
    as_bytes = {
        "type": "ByteLevel",
        "add_prefix_space": False,
        "trim_offsets": False,
        "use_regex": not pattern,
    }
    steps: list[object] = []
    if pre_tokenizer in WITH_SINGLE_DIGITS:
        steps.append({"type": "Digits", "individual_digits": True})
    if pattern:
        steps.append(
            {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}
        )
    merges = [merge.split(" ") for merge in settings["merges"]]
    return {
        "normalizer": {"type": "NFC"} if pattern in (_QWEN2, _QWEN35) else None,
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": [*steps, as_bytes]},
        "decoder": as_bytes,
        "model": {
            "type": "BPE",
            "merges": merges,
            "ignore_merges": pattern in (_LLAMA3, _TEKKEN, _O200K),
            "vocab": vocabulary,
        },
    }


def _sentence_pieces(
    settings: Mapping[str, Parsed], types: Sequence[int], vocabulary: Mapping[str, int]
) -> dict[str, object]:
    """Returns the parts of a tokenizer.json for SentencePiece.

    That joins the two neighbours which make the piece of the highest score, so the merges are in that order.
    """
    pieces = zip(settings["tokens"], settings["scores"].tolist(), types, strict=True)
    scores = {
        piece: score for piece, score, kind in pieces if kind == _NORMAL and len(piece) <= _LONGEST_PIECE
    }
    merges = []
    for piece in sorted(scores, key=lambda piece: -scores[piece]):
        for cut in range(1, len(piece)):
            if piece[:cut] in scores and piece[cut:] in scores:
                merges.append([piece[:cut], piece[cut:]])
    encoding: list[object] = [{"type": "Replace", "pattern": {"String": " "}, "content": "▁"}]
    decoding: list[object] = [{"type": "Replace", "pattern": {"String": "▁"}, "content": " "}]
    decoding += [{"type": "ByteFallback"}, {"type": "Fuse"}]
    if settings.get("add_space_prefix", True):
        encoding.insert(0, {"type": "Prepend", "prepend": "▁"})
        decoding.append({"type": "Strip", "content": " ", "start": 1, "stop": 0})
    unknown = settings["tokens"][types.index(_UNKNOWN)] if _UNKNOWN in types else None
    return {
        "normalizer": {"type": "Sequence", "normalizers": encoding},
        "pre_tokenizer": None,
        "decoder": {"type": "Sequence", "decoders": decoding},
        "model": {
            "type": "BPE",
            "merges": merges,
            "byte_fallback": True,
            "unk_token": unknown,
            "fuse_unk": True,
            "vocab": vocabulary,
        },
    }


def _post_processor(
    first: list[str], last: list[str], vocabulary: Mapping[str, int]
) -> dict[str, object] | None:
    """Returns the template that puts the tokens `first` and `last` around a text, or None if there are none."""
    if not first and not last:
        return None

    def text(name: str, type_id: int) -> list[object]:
        before = [{"SpecialToken": {"id": token, "type_id": type_id}} for token in first]
        after = [{"SpecialToken": {"id": token, "type_id": type_id}} for token in last]
        return [*before, {"Sequence": {"id": name, "type_id": type_id}}, *after]

    special = {token: {"id": token, "ids": [vocabulary[token]], "tokens": [token]} for token in first + last}
    return {
        "type": "TemplateProcessing",
        "single": text("A", 0),
        "pair": text("A", 0) + text("B", 1),
        "special_tokens": special,
    }
