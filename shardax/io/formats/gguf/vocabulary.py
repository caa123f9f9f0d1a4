"""The tokenizer in a GGUF file's metadata, as the files that transformers and tokenizers read."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

_NORMAL, _UNKNOWN, _CONTROL, _USER_DEFINED = 1, 2, 3, 4  # the types of tokens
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
# How each kind that llama.cpp names cuts text into words. None is GPT-2's way.
WORDS: dict[str, str | None] = {
    **dict.fromkeys(("gpt-2", *WITH_SINGLE_DIGITS)),
    **dict.fromkeys(("llama-bpe", "llama3", "llama-v3"), _LLAMA3),
    **dict.fromkeys(("qwen2", "deepseek-r1-qwen"), _QWEN2),
    "qwen35": _QWEN35,
    "tekken": _TEKKEN,
    "gpt-4o": _O200K,
}


def tokenizer_files(metadata: Mapping[str, Any]) -> dict[str, bytes] | None:
    """tokenizer.json, its config and the chat template. None if the tokenizer is of another kind."""
    own = {
        k.removeprefix("tokenizer.ggml."): v for k, v in metadata.items() if k.startswith("tokenizer.ggml.")
    }
    kind = str(own.get("model"))
    words = str(own.get("pre"))
    if "tokens" not in own or not (kind == "llama" or (kind == "gpt2" and words in WORDS)):
        return None
    tokens = own["tokens"]
    if not isinstance(tokens, list) or not all(type(token) is str for token in tokens):
        raise ValueError("its tokens are not strings")
    types = own["token_type"].tolist() if "token_type" in own else [_NORMAL] * len(tokens)
    named = {
        f"{role}_token": tokens[own[key]]
        for role, name in {"bos": "bos", "eos": "eos", "unk": "unknown", "pad": "padding"}.items()
        if 0 <= own.get(key := f"{name}_token_id", -1) < len(tokens)
    }
    tokenizer = _sentence_pieces(own, types) if kind == "llama" else _byte_level(own, words)
    vocabulary = tokenizer["model"]["vocab"] = {token: at for at, token in reversed(list(enumerate(tokens)))}
    added = [
        {"id": at, "content": token, "special": kind != _USER_DEFINED}
        | dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
        for at, (token, kind) in enumerate(zip(tokens, types, strict=True))
        if kind in (_UNKNOWN, _CONTROL, _USER_DEFINED) and vocabulary[token] == at
    ]
    starts = own.get("add_bos_token", kind == "llama" or WORDS[words] in (_LLAMA3, _TEKKEN))
    first = [named["bos_token"]] if starts and "bos_token" in named else []
    last = [named["eos_token"]] if own.get("add_eos_token") and "eos_token" in named else []
    tokenizer |= {"version": "1.0", "truncation": None, "padding": None, "added_tokens": added}
    tokenizer["post_processor"] = _surrounding(first, last, vocabulary)
    files = {
        "tokenizer.json": json.dumps(tokenizer, ensure_ascii=False),
        "tokenizer_config.json": json.dumps(
            {"tokenizer_class": "PreTrainedTokenizerFast", **named}, indent=2
        ),
    }
    if isinstance(template := metadata.get("tokenizer.chat_template"), str):
        files["chat_template.jinja"] = template
    return {name: text.encode() for name, text in files.items()}


def _byte_level(own: Mapping[str, Any], words: str) -> dict[str, Any]:
    pattern = WORDS[words]
    as_bytes = {
        "type": "ByteLevel",
        "add_prefix_space": False,
        "trim_offsets": False,
        "use_regex": not pattern,
    }
    steps: list[Any] = [{"type": "Digits", "individual_digits": True}] * (words in WITH_SINGLE_DIGITS)
    if pattern:
        steps.append(
            {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}
        )
    merges = [merge.split(" ") for merge in own["merges"]]
    return {
        "normalizer": {"type": "NFC"} if pattern in (_QWEN2, _QWEN35) else None,
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": [*steps, as_bytes]},
        "decoder": as_bytes,
        "model": {"type": "BPE", "merges": merges, "ignore_merges": pattern in (_LLAMA3, _TEKKEN, _O200K)},
    }


def _sentence_pieces(own: Mapping[str, Any], types: Sequence[int]) -> dict[str, Any]:
    """SentencePiece joins the two neighbours that make the piece of the highest score."""
    pieces = zip(own["tokens"], own["scores"].tolist(), types, strict=True)
    scores = {
        piece: score for piece, score, kind in pieces if kind == _NORMAL and len(piece) <= _LONGEST_PIECE
    }
    merges = [
        [piece[:cut], piece[cut:]]
        for piece in sorted(scores, key=lambda piece: -scores[piece])
        for cut in range(1, len(piece))
        if piece[:cut] in scores and piece[cut:] in scores
    ]
    encoding: list[Any] = [{"type": "Replace", "pattern": {"String": " "}, "content": "▁"}]
    decoding: list[Any] = [{"type": "Replace", "pattern": {"String": "▁"}, "content": " "}]
    decoding += [{"type": "ByteFallback"}, {"type": "Fuse"}]
    if own.get("add_space_prefix", True):
        encoding.insert(0, {"type": "Prepend", "prepend": "▁"})
        decoding.append({"type": "Strip", "content": " ", "start": 1, "stop": 0})
    unknown = own["tokens"][types.index(_UNKNOWN)] if _UNKNOWN in types else None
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
        },
    }


def _surrounding(first: list[str], last: list[str], vocabulary: Mapping[str, int]) -> dict[str, Any] | None:
    def text(name: str, number: int) -> list[dict[str, Any]]:
        before, after = (
            [{"SpecialToken": {"id": t, "type_id": number}} for t in side] for side in (first, last)
        )
        return [*before, {"Sequence": {"id": name, "type_id": number}}, *after]

    special = {token: {"id": token, "ids": [vocabulary[token]], "tokens": [token]} for token in first + last}
    template = {"single": text("A", 0), "pair": text("A", 0) + text("B", 1), "special_tokens": special}
    return {"type": "TemplateProcessing", **template} if special else None
