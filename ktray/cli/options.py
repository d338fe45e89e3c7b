"""Gives a command one option for each field of `Settings`."""

import inspect
from collections.abc import Callable
from typing import Annotated, Any, Literal, get_args, get_origin

import typer

from ktray.settings import TOKEN_COUNTS, Settings, parse_settings


def with_settings(command: Callable[..., None]) -> Callable[..., None]:
    """`command` takes a `Settings` first, and its own options after it."""

    def wrapper(**values: Any) -> None:
        command(parse_settings({name: values.pop(name) for name in Settings.model_fields}), **values)

    model, *options = map(_parameter, Settings.model_fields)
    own = [p.replace(kind=p.KEYWORD_ONLY) for p in [*inspect.signature(command).parameters.values()][1:]]
    parameters = [model, *own, *options]
    wrapper.__name__, wrapper.__doc__ = command.__name__, command.__doc__
    wrapper.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    vars(wrapper)["__signature__"] = inspect.Signature(parameters)
    return wrapper


def _parameter(name: str) -> inspect.Parameter:
    field = Settings.model_fields[name]
    is_choice = Literal in map(get_origin, (field.annotation, *get_args(field.annotation)))
    kind: Any = str if is_choice or name in TOKEN_COUNTS else field.annotation
    declare: Any = typer.Argument if field.is_required() else typer.Option
    return inspect.Parameter(
        name,
        inspect.Parameter.KEYWORD_ONLY,
        default=inspect.Parameter.empty if field.is_required() else field.default,
        annotation=Annotated[kind, declare(help=field.description, metavar="TOKENS" if name in TOKEN_COUNTS else None)],
    )
