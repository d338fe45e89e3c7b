"""Bad words, against a regular expression over the answer's text."""

import random
import re

import numpy as np
import pytest

from ktray.chat.codec import load_codec
from ktray.errors import RequestError
from ktray.messages.generation import Request, Sampling, Steering
from ktray.stage.bad_words import BadWords
from ktray.stage.constraint import Lexicon
from tests.support.devices import CPU_AND_GPU
from tests.support.pipeline import Pipeline
from tests.support.worded import worded_model

WORDS = ("no", "name", "yes no", "日本", "e", '":', "ok>")


def as_whole_word(word):
    before, after = (end.isascii() and end.isalnum() for end in (word[0], word[-1]))
    return "(?<![A-Za-z0-9])" * before + re.escape(word) + "(?![A-Za-z0-9])" * after


def test_exactly_the_tokens_that_would_complete_a_word_are_banned():
    worded, draw = worded_model(), random.Random(0)
    codec, size = load_codec(worded.path), worded.model.vocab_size
    lexicon = Lexicon(codec.vocabulary, codec.end_tokens, size)
    any_word = re.compile("|".join(map(as_whole_word, WORDS)).encode())
    tempting = [token for token, piece in enumerate(lexicon.pieces) if piece in " ".join(WORDS).encode() and piece]
    seen = set()
    for _ in range(20):
        words, text = BadWords(lexicon.word_list(WORDS)), b""
        for _ in range(25):
            words.ban(banned := np.zeros(size, bool))
            assert banned.tolist() == [bool(any_word.search(text + piece)) for piece in lexicon.pieces], text
            seen.add(banned.tobytes())
            token = draw.choice([token for token in tempting if not banned[token]])
            words.accept(token)
            text += lexicon.pieces[token]
    assert len(seen) > 4


@pytest.mark.parametrize("device", CPU_AND_GPU)
def test_no_spelling_of_a_bad_word_is_sampled(device):
    worded = worded_model()
    ids = worded.tokenizer.token_to_id
    tempted = Steering(tuple((ids(text), 60.0) for text in ("n", "o", "Ġ", "Ġno", "<|im_start|>")))
    careful = Steering(tempted.logit_bias, bad_words=("no", "<|im_start|>"))
    stuck = Steering(grammar='start: "no"', bad_words=("no",))
    requests = [Request((5,), 60, Sampling(9.0), worded.ends, steering=each) for each in (tempted, careful, stuck)]
    with Pipeline(worded.path, device) as pipeline:
        *answers, error = pipeline.answers(requests)
    free, kept = (worded.tokenizer.decode(answer.tokens, skip_special_tokens=False) for answer in answers)
    for pattern in (r"\bno\b", "im_start"):
        assert re.search(pattern, free)
        assert not re.search(pattern, kept)
    assert isinstance(error, RequestError)
    assert "bad_words" in str(error)
