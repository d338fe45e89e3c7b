import pytest

from ktray.chat.codec import load_codec
from ktray.chat.conversation import Chat, Message, Tool
from ktray.chat.errors import PromptTooLongError
from ktray.chat.length_limit import refuse_far_too_long
from tests.chat.chats import QUESTION, published, stand_in
from tests.chat.files import write_folder
from tests.chat.texts import mixed_texts

LIMIT = 20_000
HUGE = {"digits": "7" * 1_500_000, "emoji": "🚀" * 2_000_000, "sparse at first": " " * 100_000 + "文" * 1_000_000}


@pytest.mark.parametrize("kind", HUGE)
def test_a_huge_text_is_refused_after_a_few_small_windows(kind):
    codec, sizes = published("granite"), []

    def encode(text):
        sizes.append(len(text))
        return codec.encode(text)

    with pytest.raises(PromptTooLongError, match=r"at least [\d,]+ tokens, and the limit is 20,000"):
        refuse_far_too_long(HUGE[kind], encode, LIMIT)
    assert max(sizes) < 20_000
    assert sum(sizes) < 150_000


@pytest.mark.parametrize(
    "chat",
    [
        Chat([Message("user", HUGE["digits"])]),
        Chat([Message("tool", "7" * 100)] * 2_000),
        Chat([QUESTION], [Tool("huge", HUGE["emoji"])]),
    ],
)
def test_every_part_of_a_chat_counts(chat):
    with pytest.raises(PromptTooLongError) as refusal:
        stand_in("hermes").prepare_chat(chat, limit=LIMIT)
    assert not refusal.value.exact
    assert LIMIT < refusal.value.tokens < 200_000


@pytest.mark.parametrize("model", ["granite_folder", "llama_gguf"])
def test_a_text_that_just_fits_gets_its_exact_tokens(request, model):
    codec = load_codec(request.getfixturevalue(model))
    for text in ["".join(mixed_texts()) * 3, "a" + "100" * 15_000, " " * 100_000, "<|end_of_text|></s>" * 3_000]:
        tokens = codec.encode(text)
        assert codec.encode(text, limit=len(tokens)) == tokens
        with pytest.raises(PromptTooLongError) as refusal:
            codec.encode(text, limit=len(tokens) - 1)
        assert (refusal.value.tokens, refusal.value.exact) == (len(tokens), True)


def test_a_short_text_is_counted_exactly_with_its_bos_however_small_the_limit(tmp_path):
    with pytest.raises(PromptTooLongError, match="has 1,001 tokens, and the limit is 5"):
        load_codec(write_folder(tmp_path, add_bos_token=True)).encode("a" * 1000, limit=5)
