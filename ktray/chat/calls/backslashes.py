r"""Decides whether a JSON string with an unknown escape has only one reading.

An unknown escape shows that the model did not escape its backslashes, so the `\n` of `C:\Users\new` may be no line end.
"""

import re

_LINE_END = re.compile(r"(?:\\r)?\\n(?:\\t)*")  # with the next line's indent
_UNLIKE_REGEX_ESCAPE = re.compile(r"\\(?:[rt]|[A-Za-z]{2})")  # as in a path, or a command of LaTeX
_LITERAL = re.compile(
    r"""
    \"{3} | '{3} | (?<=\w)'(?:s|t|d|m|re|ve|ll)\b  # A docstring's quotes and an apostrophe open nothing.
    | "[^"\n]*+" | '[^'\n]*+' | `[^`\n]*+`
    | /[^/\\\n'"]*+\\[^/\n]*+/  # a regular expression of JavaScript or sed
    """,
    re.VERBOSE,
)


def has_one_reading(written: str, decoded: set[str]) -> bool:
    """`written` is the text between the quotes, and `decoded` has the letter of each valid escape in it.

    Escaped quotes are never in doubt. Line ends are not in source code whose regular expressions lack their second
    backslashes: there, every unknown escape is inside a literal, and every line end outside.
    """
    letters = decoded - {'"', "'"}
    if not letters:
        return True
    if letters - {"n", "r", "t"}:
        return False
    code = _LINE_END.sub("\n", written.replace('\\"', '"'))
    return not _UNLIKE_REGEX_ESCAPE.search(code) and not re.search(r"""[\\'"]""", _LITERAL.sub("", code))
