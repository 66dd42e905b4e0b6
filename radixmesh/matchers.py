"""llguidance's view of the vocabulary. The tokenizer checks grammars as the worker runs them."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from radixmesh.checkpoint import read_json
from radixmesh.settings import Settings
from radixmesh.vocabulary import find_tokenizer

_LIMITS = LLParserLimits(max_lexer_states=50_000, verbose_errors=False)
_MESSAGE_CHARACTERS = 400
_SLICES = [r"[\x20\x0A\x0D\x09]+"]
_SLICES += [r'[^"\\\x00-\x1F\x7F]' + count for count in ("{1,5}", "{1,8}", "{1,12}", "{1,30}", "+")]
"""Sets of tokens that a mask can allow at once. These halve its cost near a string's maxLength."""


def is_marker(content: str, special: bool) -> bool:
    """Whether an added token is no text to a grammar, which must then name it by its id."""
    return special or (content.startswith("<") and content.endswith(">"))


def load_vocabulary(
    settings: Settings, size: int | None = None, end_ids: Sequence[int] = ()
) -> LLTokenizer:
    """Raises ValueError if llguidance does not know the tokenizer's kind."""
    if isinstance(source := find_tokenizer(settings), Path):
        spec, config = read_json(source / "tokenizer.json"), source / "tokenizer_config.json"
        # Some checkpoints name their newest tokens only here.
        newest = read_json(config).get("added_tokens_decoder") if config.is_file() else None
    else:
        spec, newest = json.loads(source.to_str()), None
    added = {int(key): token for key, token in (newest or {}).items()}
    added |= {token["id"]: token for token in spec.get("added_tokens") or ()}
    # Gemma 3's smaller models have no logit for their tokenizer's image token.
    added = {key: token for key, token in added.items() if size is None or key < size}
    added |= {token_id: {"content": "", "special": True} for token_id in end_ids}
    # Text that a grammar forces is tokenized, and must come out as exactly that text. So no text
    # may spell a marker, and none may be normalized or get a space in front.
    names = {
        token_id: f"<\uffff{token_id}>"
        if is_marker(token["content"], token.get("special", False))
        else token["content"]
        for token_id, token in sorted(added.items())
    }
    _rename(spec["model"], names)
    plain = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized", "special"], False)
    spec["added_tokens"] = [{"id": key, "content": name, **plain} for key, name in names.items()]
    spec["normalizer"] = _verbatim(spec.get("normalizer"))
    spec["pre_tokenizer"] = _verbatim(spec.get("pre_tokenizer"))
    spec["truncation"] = spec["padding"] = spec["post_processor"] = None
    return LLTokenizer(json.dumps(spec), size, list(end_ids) or None, _SLICES)


def compile_grammar(vocabulary: LLTokenizer, grammar: str) -> LLMatcher:
    return LLMatcher(vocabulary, grammar, log_level=0, limits=_LIMITS)


def complaint(matcher: LLMatcher) -> str:
    """Why a matcher has failed."""
    text = matcher.get_error().replace("<non-verbose/>", "").strip()
    if text == "NoExtensionBias":
        return "no token can continue it"
    return " ".join(text.split())[:_MESSAGE_CHARACTERS]


def _rename(model: dict[str, Any], names: dict[int, str]) -> None:
    vocabulary = model["vocab"]
    if isinstance(vocabulary, dict):
        kept = {text: key for text, key in vocabulary.items() if key not in names}
        model["vocab"] = kept | {name: key for key, name in names.items()}
        model["unk_token"] = names.get(vocabulary.get(model.get("unk_token"), -1))
    else:
        for key, entry in enumerate(vocabulary):
            entry[0] = names.get(key, entry[0])


def _verbatim(stage: dict[str, Any] | None) -> dict[str, Any] | None:
    if not stage or stage["type"] in ("NFC", "NFD", "NFKC", "NFKD"):
        return None
    for key in "normalizers", "pretokenizers":
        if key in stage:
            stage[key] = [kept for each in stage[key] if (kept := _verbatim(each))]
    if stage["type"] == "ByteLevel":
        stage["add_prefix_space"] = False
    return stage
