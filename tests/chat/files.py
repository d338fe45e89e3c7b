"""Small tokenizers in both formats, written where a test asks."""

import json
from pathlib import Path

import gguf
import pytest
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers

from ktray.chat.conversation import Chat, Message

SHARED = Path(__file__).resolve().parents[3] / "shared" / "data"

# Every byte is its own token, with the byte's value as its id; then come these.
BOS, EOS, THINK = 256, 257, 258
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}"
    "{% if m.content == 'raise' %}{{ raise_exception('roles must alternate') }}{% endif %}"
    "[{{ m.role }}]{{ m.content }}{% endfor %}{% if add_generation_prompt %}[assistant]{% endif %}"
)


def shared_file(name: str) -> Path:
    if not (SHARED / name).exists():
        pytest.skip(f"needs ../shared/data/{name}")
    return SHARED / name


def encode_chat(codec, messages, **options) -> list[int]:
    return list(codec.prepare_chat(Chat([Message(**message) for message in messages], **options)).tokens)


def byte_tokens() -> list[str]:
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    stand_ins = (character for character in alphabet if ord(character) > 255)
    return [chr(byte) if chr(byte) in alphabet else next(stand_ins) for byte in range(256)]


def byte_tokenizer() -> Tokenizer:
    tokenizer = Tokenizer(models.BPE({token: index for index, token in enumerate(byte_tokens())}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<s>", "</s>"])
    tokenizer.add_tokens([AddedToken("<thínk>", normalized=False)])
    return tokenizer


def write_folder(folder: Path, tokenizer: Tokenizer | None = None, **config) -> Path:
    (tokenizer or byte_tokenizer()).save(str(folder / "tokenizer.json"))
    config = {"bos_token": "<s>", "eos_token": {"content": "</s>"}, "chat_template": TEMPLATE} | config
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return folder


def write_gguf(path: Path, chat_template: str | None = TEMPLATE, sampling=None, **keys) -> Path:
    """`keys` replace the `tokenizer.ggml.*` keys of the byte tokenizer; None removes one."""
    kinds = gguf.TokenType
    keys = {
        "model": "gpt2",
        "pre": "refact",
        "tokens": [*byte_tokens(), "<s>", "</s>", "<thínk>"],
        "token_type": [kinds.NORMAL] * 256 + [kinds.CONTROL, kinds.CONTROL, kinds.USER_DEFINED],
        "bos_token_id": BOS,
        "eos_token_id": EOS,
    } | keys
    writer = gguf.GGUFWriter(path, "llama")
    adders = {str: writer.add_string, bool: writer.add_bool, int: writer.add_uint32, list: writer.add_array}
    for key, value in keys.items():
        if value is not None:
            adders[type(value)](f"tokenizer.ggml.{key}", value)
    for key, value in (sampling or {}).items():
        (writer.add_int32 if isinstance(value, int) else writer.add_float32)(f"general.sampling.{key}", value)
    if chat_template:
        writer.add_chat_template(chat_template)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()
    return path
