"""A tiny model with a tokenizer, which is smaller than its vocabulary, as real ones are."""

import functools
import json
import shutil
import tempfile
from dataclasses import dataclass
from pathlib import Path

from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

from tests.support.tiny import TinyModel, tiny_model

# Valid, and fine for one token. Then the parser reaches a limit.
ENDLESS_GRAMMAR = 'start: /[a-z]/ "," rest\nrest: "b" rest'

_CONTROLS = ["<|im_start|>", "<|im_end|>", "<|endoftext|>"]
_TEXT = '{"name":"é日本","items":[{"id":10,"ok":true},{"id":-2.5,"ok":false}],"next":null} <b>x</b>{ >\n yes no think'


@dataclass(frozen=True, eq=False)
class WordedModel:
    path: Path
    model: TinyModel
    tokenizer: Tokenizer

    @property
    def ends(self):
        return frozenset(map(self.tokenizer.token_to_id, _CONTROLS[1:]))

    def text(self, tokens):
        """Of an answer that stopped. Any other control token shows."""
        assert tokens[-1] in self.ends
        assert max(tokens) < self.tokenizer.get_vocab_size()
        return self.tokenizer.decode(tokens[:-1], skip_special_tokens=False)


@functools.cache
def worded_model(whole_tag=True):
    """Without `whole_tag`, `</think>` takes several tokens."""
    model, tokenizer = tiny_model("qwen3", "safetensors"), Tokenizer(models.BPE())
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=400, initial_alphabet=alphabet, show_progress=False)
    tokenizer.train_from_iterator([_TEXT], trainer)
    tokenizer.add_special_tokens(_CONTROLS + ["</think>"] * whole_tag)
    assert tokenizer.get_vocab_size() < model.vocab_size
    path = Path(tempfile.mkdtemp(dir=model.path.parent))
    shutil.copytree(model.path, path, dirs_exist_ok=True)
    tokenizer.save(str(path / "tokenizer.json"))
    (path / "tokenizer_config.json").write_text(json.dumps({"eos_token": _CONTROLS[1]}))
    return WordedModel(path, model, tokenizer)
