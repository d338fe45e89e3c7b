"""Byte-level BPE: the alphabet of its tokens, and how each family splits text before merging."""

from collections.abc import Sequence
from dataclasses import dataclass

from tokenizers import Regex, Tokenizer, models, normalizers, pre_tokenizers


@dataclass(frozen=True)
class Splitting:
    """Each pattern cuts the parts that the previous one left; no merge crosses a cut."""

    patterns: tuple[str, ...]
    nfc: bool = False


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

_GPT2 = (rf"{_CONTRACTIONS}| ?\p{{L}}+| ?\p{{N}}+| ?[^\s\p{{L}}\p{{N}}]+|{_SPACES}",)
_QWEN2 = (
    rf"(?i:{_CONTRACTIONS})|[^\r\n\p{{L}}\p{{N}}]?\p{{L}}+|\p{{N}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*"
    rf"|{_LINE_ENDS}|{_SPACES}",
)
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
# "refact" (Granite), and does not normalise for "qwen2".
SPLITTINGS = {
    "deepseek-llm": Splitting(_DEEPSEEK_LLM),
    "deepseek-v3": Splitting(_DEEPSEEK_V3),
    "qwen2": Splitting(_QWEN2, nfc=True),
    "refact": Splitting(_GPT2),
}

# A visible Latin-1 character stands for its own byte; the other bytes take the code points from 256 on.
_INVISIBLE = [*range(0x21), *range(0x7F, 0xA1), 0xAD]
_TO_LATIN1 = {0x100 + index: byte for index, byte in enumerate(_INVISIBLE)}


def spelt_bytes(token: str) -> bytes:
    try:
        return token.translate(_TO_LATIN1).encode("latin-1")
    except UnicodeEncodeError:  # some vocabularies hold plain text among their ordinary tokens
        return token.encode()


def build_tokenizer(tokens: Sequence[str], merges: Sequence[str], splitting: Splitting) -> Tokenizer:
    """A merge is two tokens with a space between them."""
    ids = {token: index for index, token in enumerate(tokens)}
    tokenizer = Tokenizer(models.BPE(ids, [merge.partition(" ")[::2] for merge in merges]))
    if splitting.nfc:
        tokenizer.normalizer = normalizers.NFC()
    cuts = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in splitting.patterns]
    spell = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*cuts, spell])
    return tokenizer
