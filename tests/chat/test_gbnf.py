"""A client's own grammars. GBNF is checked against Python's regular expressions."""

import itertools
import random
import re

import pytest
from llguidance import LLMatcher, LLTokenizer

from ktray.chat.errors import TextError
from ktray.chat.gbnf import gbnf_as_lark
from ktray.chat.grammars import grammar_for_choices, grammar_for_regex, grammar_for_text

BYTES = LLTokenizer("byte")
RECURSION = '\nnever ::= "@" never | "@"'  # a rule that makes a grammar recursive, if that names it


def accepted(grammar, texts):
    matcher = LLMatcher(BYTES, grammar, log_level=0)
    assert not matcher.is_error(), matcher.get_error()
    return [text for text in texts if matcher.validate_tokens([*text.encode(), BYTES.eos_token]) > len(text.encode())]


def random_expression(draw, rules, depth):
    """As GBNF, and as a regular expression. Some of its parts become rules of their own."""
    if not depth:
        return draw.choice(
            [('"a"', "a"), ('"ab"', "ab"), ('"b"', "b"), ("[a-b]", "[a-b]"), ("[^a]", "[^a]"), ('""', "")]
        )
    (first, first_regex), (second, second_regex) = (random_expression(draw, rules, depth - 1) for _ in range(2))
    times = draw.choice(["*", "+", "?", "{2}", "{1,}", "{0,2}", "{0}"])
    gbnf, regex = draw.choice(
        [
            (f"{first} {second}", f"{first_regex}{second_regex}"),
            (f"({first} | {second})", f"(?:{first_regex}|{second_regex})"),
            (f"({first}){times} {second}", f"(?:{first_regex}){times}{second_regex}"),
        ]
    )
    if draw.random() < 0.5:
        rules.append(f"rule-{len(rules)} ::= {gbnf}")
        return f"rule-{len(rules) - 1}", regex
    return gbnf, regex


@pytest.mark.parametrize("is_recursive", [False, True])
def test_a_grammar_accepts_exactly_its_language(is_recursive):
    draw = random.Random(0)
    texts = ["".join(letters) for length in range(5) for letters in itertools.product("abc", repeat=length)]
    for _ in range(60):
        gbnf, regex = random_expression(draw, rules := [], 3)
        source = "\n".join([f"root ::= {gbnf} {'never?' * is_recursive}", *rules]) + RECURSION
        assert accepted(gbnf_as_lark(source), texts) == [text for text in texts if re.fullmatch(regex, text)], source


@pytest.mark.parametrize("ending", ["", " never?" + RECURSION], ids=["plain", "recursive"])
@pytest.mark.parametrize(
    ("rule", "good", "bad"),
    [
        (r'"\x41\u00e9\U0001F680\n\t\"\\"', ['Aé🚀\n\t"\\'], ["A"]),
        (r"[\]\[\\^&&~~/-]+", ["][\\^&~/-"], ["a", "."]),
        (r"[^\x00-\x1F#] [ぁ-ゟ]", ["aの"], ["\nの", "#の", "aa"]),
        (". .", ["\n日"], ["abc"]),
        ('"#" # a comment, with "\r\n  | "b"', ["#", "b"], ["#b"]),
        ('( "a"\n "b" ){ 1, 2 }?', ["", "abab"], ["ababab"]),
        ('| "a"', ["", "a"], ["aa"]),
    ],
)
def test_characters_comments_and_line_ends_are_read_as_llama_cpp_reads_them(rule, good, bad, ending):
    source = f"# The top.\nroot ::= first{ending}\nfirst ::=\n{rule}"
    assert accepted(gbnf_as_lark(source), good + bad) == good


def test_a_recursive_grammar_counts_its_brackets_and_ends_a_word_with_a_letter():
    grammar = grammar_for_text('root ::= "(" root ")" | word "s"\nword ::= [a-z]+')
    assert accepted(grammar, ["cats", "((cats))", "(cats", "(cat)", "s"]) == ["cats", "((cats))"]


def test_lark_a_regex_and_choices_hold_for_the_whole_answer():
    texts = ["", "a/b", "a/b ", 'say "é"\n', "7"]
    assert accepted(grammar_for_text('?start: "a/b" | DIGIT\nDIGIT: /[0-9]/'), texts) == ["a/b", "7"]
    assert accepted(grammar_for_regex(r"^\w/\w$|\d"), texts) == ["a/b", "7"]
    assert accepted(grammar_for_choices(["", "a/b", 'say "é"\n']), texts) == ["", "a/b", 'say "é"\n']


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ('answer ::= "a"', "no rule named root"),
        ('"a"', "line 1: a grammar begins"),
        ('root ::= "a"\n\n  | other', "line 3: the rule other is not defined"),
        ('root ::= "a', "cannot read"),
        ("root ::= <think>", "cannot read '<think>'"),
        ('root ::= ("a"', "never closed"),
        ('root ::= "a")', "closes nothing"),
        ("root ::= *", "follows nothing"),
        (r'root ::= "\q"', "no character"),
        (r"root ::= [\ud800]", "no character"),
        ("root ::= " + "(" * 5000, "nested 24 deep"),
        ("root ::= [z-a]", "cannot be enforced"),
        ("start: missing", "cannot be enforced.*missing"),
    ],
    ids=lambda value: value[:20],
)
def test_a_faulty_grammar_is_refused_with_its_cause(source, cause):
    with pytest.raises(TextError, match=cause):
        grammar_for_text(source)


def test_a_grammar_that_overflows_llguidances_stack_is_refused():
    chain = "".join(f"a{index} ::= a{index + 1}\n" for index in range(10_000))
    with pytest.raises(TextError, match="nests too deeply"):
        grammar_for_text(f'root ::= a0\n{chain}a10000 ::= "x"')


@pytest.mark.slow
@pytest.mark.parametrize(
    ("source", "cause"),
    [("root ::= " + '"a"? ' * 50_000, "takes over 3 s"), (f'root ::= "{"a" * 70_000}" root?', "it is too large")],
    ids=["endless", "panic"],
)
def test_a_grammar_that_stalls_llguidance_or_makes_it_panic_is_refused_in_plain_words(source, cause):
    with pytest.raises(TextError, match=cause) as refusal:
        grammar_for_text(source)
    assert not re.search(r"panic|\.rs|backtrace", str(refusal.value))
