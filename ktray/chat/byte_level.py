"""Byte-level BPE: the alphabet of its tokens, and how each family splits text before merging."""

from collections.abc import Sequence
from dataclasses import dataclass

from ktray.chat.tokenizer import Description


@dataclass(frozen=True)
class Splitting:
    """Each pattern cuts the parts that the previous one left; no merge crosses a cut."""

    patterns: tuple[str, ...]
    nfc: bool = False
    whole_words: bool = False  # a part that is a token is taken as it is, whatever the merges would make of it
    add_bos: bool | None = None  # for a GGUF that does not say


# A run of spaces leaves its last one to the word that follows.
_SPACES = r"\s+(?!\S)|\s+"
_LINE_ENDS = r"\s*[\r\n]+"
_CONTRACTIONS = "'(?:s|t|re|ve|m|ll|d)"
_ASCII_MARKS = r"[!-/:-@\[-`{-~]"
# DeepSeek's first tokenizer lists the letters that have a case, except for some late or rare blocks.
_CASED_LETTER = (
    r"[\p{Lu}\p{Ll}\p{Lt}&&[^\x{560}-\x{588}\x{10c7}-\x{10ff}\x{1c80}-\x{1c8f}\x{2d00}-\x{2d2f}\x{a790}-\x{a7ff}"
    r"\x{ab30}-\x{ab6f}\x{10570}-\x{105bf}\x{10d40}-\x{10d8f}\x{16e40}-\x{1dfff}]]"
)

_WORD_START = r"[^\r\n\p{L}\p{N}]?"
_PUNCTUATION = r" ?[^\s\p{L}\p{N}]+"


def _by_word(digits: str) -> tuple[str]:
    word = rf"(?i:{_CONTRACTIONS})|{_WORD_START}\p{{L}}+"
    return (rf"{word}|{digits}|{_PUNCTUATION}[\r\n]*|{_LINE_ENDS}|{_SPACES}",)


def _by_case(excluding: str = "", ending: str = "") -> str:
    """A word ends where small letters give way to capitals. Letters without a case count as both."""
    capital, small = (rf"[{cased}\p{{Lm}}\p{{Lo}}\p{{M}}{excluding}]" for cased in (r"\p{Lu}\p{Lt}", r"\p{Ll}"))
    return f"{_WORD_START}{capital}*{small}+{ending}|{_WORD_START}{capital}+{small}*{ending}"


_GPT2 = (rf"{_CONTRACTIONS}| ?\p{{L}}+| ?\p{{N}}+|{_PUNCTUATION}|{_SPACES}",)
_QWEN2 = _by_word(r"\p{N}")
_LLAMA3 = _by_word(r"\p{N}{1,3}")
_TEKKEN = (rf"{_by_case()}|\p{{N}}|{_PUNCTUATION}[\r\n/]*|{_LINE_ENDS}|{_SPACES}",)
_KIMI_WORD = _by_case(r"&&[^\p{Han}]", f"(?i:{_CONTRACTIONS})?")
_KIMI = (rf"\p{{Han}}+|{_KIMI_WORD}|\p{{N}}{{1,3}}|{_PUNCTUATION}[\r\n]*|{_LINE_ENDS}|{_SPACES}",)
_DEEPSEEK_LLM = (
    r"[\r\n]",
    rf"\s?{_CASED_LETTER}+",
    r"\s?[!-/:-~\x{ff01}-\x{ff0f}\x{ff1a}-\x{ff5e}\x{2018}-\x{201f}\x{3000}-\x{3002}]+",
    r"(?<!\s)\s+\z",  # without the look-behind, a long run of spaces takes quadratic time
    r"[\x{800}-\x{9fa5}\x{ac00}-\x{d7ff}]+",
    r"\p{N}",
)
_DEEPSEEK_V3 = (
    r"\p{N}{1,3}",
    r"[\x{3040}-\x{30ff}\x{4e00}-\x{9fa5}]+",
    rf"{_ASCII_MARKS}[A-Za-z]+|[^\r\n\p{{L}}\p{{P}}\p{{S}}]?[\p{{L}}\p{{M}}]+| ?[\p{{P}}\p{{S}}]+[\r\n]*"
    rf"|{_LINE_ENDS}|{_SPACES}",
)

# Keyed by a GGUF's `tokenizer.ggml.pre`. Where llama.cpp and the family's own tokenizer.json differ, the
# latter is followed, so that both formats of a model see the same tokens: llama.cpp also cuts at digits for
# "refact" (Granite), does not normalise for "qwen2", and does not cut where the case changes for "kimi-k2".
SPLITTINGS = {
    "deepseek-llm": Splitting(_DEEPSEEK_LLM),
    "deepseek-v3": Splitting(_DEEPSEEK_V3),
    "kimi-k2": Splitting(_KIMI, whole_words=True),
    "glm4": Splitting(_LLAMA3, whole_words=True),
    **dict.fromkeys(("chatglm-bpe", "dbrx", "smaug-bpe"), Splitting(_LLAMA3)),
    **dict.fromkeys(("llama-bpe", "llama3", "llama-v3"), Splitting(_LLAMA3, whole_words=True, add_bos=True)),
    **dict.fromkeys(("qwen2", "deepseek-r1-qwen"), Splitting(_QWEN2, nfc=True)),
    **dict.fromkeys(("refact", "gpt-2"), Splitting(_GPT2)),
    **dict.fromkeys(("smollm", "starcoder"), Splitting((r"\p{N}", *_GPT2))),
    **dict.fromkeys(("tekken", "pixtral"), Splitting(_TEKKEN, whole_words=True, add_bos=True)),
}

# A visible Latin-1 character stands for its own byte; the other bytes take the code points from 256 on.
_INVISIBLE = [*range(0x21), *range(0x7F, 0xA1), 0xAD]
_TO_LATIN1 = {0x100 + index: byte for index, byte in enumerate(_INVISIBLE)}
_FROM_LATIN1 = {byte: point for point, byte in _TO_LATIN1.items()}


def spell(data: bytes) -> str:
    return data.decode("latin-1").translate(_FROM_LATIN1)


def spelt_bytes(token: str) -> bytes:
    try:
        return token.translate(_TO_LATIN1).encode("latin-1")
    except UnicodeEncodeError:  # some vocabularies hold plain text among their ordinary tokens
        return token.encode()


def describe(tokens: Sequence[str], merges: list[tuple[str, str]], splitting: Splitting) -> Description:
    ids = {token: index for index, token in enumerate(tokens)}
    cuts = [
        {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}
        for pattern in splitting.patterns
    ]
    to_bytes = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False}
    return {
        "version": "1.0",
        "normalizer": {"type": "NFC"} if splitting.nfc else None,
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": [*cuts, to_bytes]},
        "model": {"type": "BPE", "vocab": ids, "merges": merges, "ignore_merges": splitting.whole_words},
        "decoder": to_bytes,
    }
