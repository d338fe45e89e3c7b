"""Reads a YAML file that a person has written, and names the line of what is wrong with it."""

from pathlib import Path
from typing import Any, NamedTuple

import yaml

from ktray.errors import PlanError


class YamlFile(NamedTuple):
    content: Any
    tree: Any  # PyYAML's nodes, which know their lines
    hint: str  # to append to any complaint about the content


def read_yaml(path: Path, kind: str) -> YamlFile:
    """`kind` is what messages call the file."""
    try:
        text = path.read_bytes()  # PyYAML tells the encoding from a byte order mark
        tree = yaml.compose(text, yaml.SafeLoader)
        _refuse_repeated_keys(tree, set())
        return YamlFile(yaml.safe_load(text), tree, _no_break_hint(text))
    except OSError as error:
        raise PlanError(f"cannot read the {kind} {path}: {error.strerror}") from None
    except yaml.reader.ReaderError as error:
        raise PlanError(f"{path} is not text at byte {error.position}; save it as UTF-8") from None
    except yaml.MarkedYAMLError as error:
        raise PlanError(f"{path}, {_explain(error)}{_no_break_hint(text)}") from None
    except (ValueError, RecursionError) as error:
        raise PlanError(f"{path} is not valid YAML: {error}") from None


def _refuse_repeated_keys(node: Any, visited: set[Any], is_list_entry: bool = False) -> None:
    """YAML forbids them, but PyYAML keeps the last, so a forgotten `-` would drop the list entry before it.

    Elsewhere than in a list's entry, a line that only repeats an earlier one loses nothing, and is let through.
    """
    if node in visited:  # by way of an alias
        return
    visited.add(node)
    if isinstance(node, yaml.SequenceNode):
        for entry in node.value:
            _refuse_repeated_keys(entry, visited, is_list_entry=True)
    elif isinstance(node, yaml.MappingNode):
        given: dict[str, Any] = {}
        for key, value in node.value:
            _refuse_repeated_keys(value, visited)
            if not isinstance(key, yaml.ScalarNode):
                continue
            first_key, first_value = given.setdefault(key.value, (key, value))
            if first_key is not key and (is_list_entry or first_value.value != value.value):
                remedy = "begin each entry of the list with `- `" if is_list_entry else "keep one of them"
                problem = f"the key `{key.value}` was already given at line {first_key.start_mark.line + 1}; {remedy}"
                raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)


def _explain(error: yaml.MarkedYAMLError) -> str:
    problem, mark = str(error.problem), error.problem_mark
    if "'\\t'" in problem:
        problem = "YAML allows no tab here; use spaces"
    elif "escape character" in problem:
        problem += "; between double quotes, write each backslash twice"
    return f"line {mark.line + 1 if mark else 1}: {problem}"


def _no_break_hint(text: bytes) -> str:
    """Text copied from a web page may have them, and they look like any other space."""
    before, found, _ = text.partition("\N{NO-BREAK SPACE}".encode())
    line = before.count(b"\n") + 1
    return f" (line {line} has a no-break space, which YAML does not take for a space)" if found else ""
