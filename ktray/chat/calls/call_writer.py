"""Where a parser puts the calls that it finds."""

import re
from collections.abc import Callable, Sequence

from ktray.chat.calls.json_copy import JsonWriter
from ktray.chat.conversation import CallArguments, CallStart, Part, Tool
from ktray.chat.reader import MalformedError, Reader

NAME = re.compile(r"[^\n<>]*")  # as far as a name can reach where it is not quoted
_PLAUSIBLE_NAME = re.compile(r"[\w.:/-]{1,256}")


class CallWriter:
    """A call's arguments get their last brace only once the text after the call shows that the call ended there."""

    def __init__(
        self, reader: Reader, emit: Callable[[Part], None] | None, tools: Sequence[Tool], parallel: bool = True
    ) -> None:
        """Without `emit` this is a trial, whose caller checks what follows the calls."""
        self.is_trial = emit is None
        self.schemas = {tool.name: tool.parameters for tool in tools}
        self.arguments = JsonWriter(self._write)
        self.count = 0
        self.passed_on = 0  # The reader's position after the last text that became part of a call.
        self._reader, self._emit, self._parallel = reader, emit, parallel

    @property
    def is_unfinished(self) -> bool:
        return bool(self.arguments.closers)

    def start(self, name: object) -> None:
        """A tool that does not exist is passed on too: the client's complaint lets the model correct itself."""
        if not isinstance(name, str) or not (name in self.schemas or _PLAUSIBLE_NAME.fullmatch(name)):
            raise MalformedError
        self.count += 1
        self._pass_on(CallStart(name))

    def _write(self, text: str) -> None:
        self._pass_on(CallArguments(text))

    def _pass_on(self, part: Part) -> None:
        self.passed_on = self._reader.position
        if self._emit and (self._parallel or self.count == 1):
            self._emit(part)
