import random

from ktray.chat.text_stream import TextStream, TokenStopFilter


def run(pieces, stops=()):
    """What each token released, and then what finishing did."""
    stream, released = TextStream(pieces.__getitem__, TokenStopFilter(stops, {})), []
    for token in range(len(pieces)):
        released.append(stream.push(token))
        if stream.stopped:
            break
    return [*released, stream.finish()]


def test_a_character_is_released_with_its_last_byte():
    assert run([b"a\xf0\x9f", b"\x9a", b"\x80b"]) == ["a", "", "🚀b", ""]


def test_invalid_bytes_are_replaced_and_an_unfinished_character_is_dropped():
    assert run([b"\x80", b"a", b"\xf0\x9f"]) == ["\ufffd", "a", "", ""]


def test_text_is_held_only_while_it_may_begin_a_stop_string():
    assert run([b"xa", b"b", b"a", b"y", b"ab"], ["abc"]) == ["x", "", "ab", "ay", "", "ab"]


def test_the_stop_string_that_starts_first_wins():
    assert run([b"xabc", b"y"], ["b", "abc"]) == ["x", ""]


def test_the_stream_names_the_string_that_stopped_it():
    stream = TextStream([b"xab", b"c"].__getitem__, TokenStopFilter(["q", "abc"], {}))
    assert [(stream.push(token), stream.stopped) for token in range(2)] == [("x", None), ("", "abc")]


def test_an_empty_stop_string_never_matches():
    assert run([b"a", b"b"], [""]) == ["a", "b", ""]


def test_stopping_agrees_with_searching_the_whole_text_after_every_token():
    draw = random.Random(0)
    for _ in range(2000):
        data = "".join(draw.choices("ab文🚀", k=12)).encode()
        cuts = sorted(draw.choices(range(len(data)), k=8))
        pieces = [data[start:end] for start, end in zip([0, *cuts], [*cuts, None], strict=True)]
        stops = ["".join(draw.choices("ab文🚀", k=draw.randint(1, 4))) for _ in range(2)]
        for count in range(1, len(pieces) + 1):
            expected = b"".join(pieces[:count]).decode(errors="ignore")
            if starts := [expected.index(stop) for stop in stops if stop in expected]:
                expected = expected[: min(starts)]
                break
        released = run(pieces, stops)
        assert ("".join(released), len(released) - 1) == (expected, count)
