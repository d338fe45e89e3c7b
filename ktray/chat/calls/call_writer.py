"""Where a parser puts the calls that it finds."""

import re
from collections.abc import Callable, Sequence

from ktray.chat.calls.json_copy import JsonWriter
from ktray.chat.conversation import CallArguments, CallStart, Part, Tool
from ktray.chat.reader import MalformedError, Reader

NAME = re.compile(r"[^\n<>]*")  # as far as a name can reach where it is not quoted
_PLAUSIBLE_NAME = re.compile(r"[\w.:/-]{1,256}")


class CallWriter:
    """Keeps the reader's mark just after the last text that was passed on, for a malformed call to go back to."""

    def __init__(self, reader: Reader, emit: Callable[[Part], None], tools: Sequence[Tool], parallel: bool) -> None:
        self.schemas = {tool.name: tool.parameters for tool in tools}
        self.arguments = JsonWriter(self._write)
        self.count = 0
        self._reader, self._emit, self._parallel = reader, emit, parallel

    def start(self, name: object) -> None:
        """A tool that does not exist is passed on too: the client's complaint lets the model correct itself."""
        if not isinstance(name, str) or not (name in self.schemas or _PLAUSIBLE_NAME.fullmatch(name)):
            raise MalformedError
        self.count += 1
        self._pass_on(CallStart(name))

    def abandon(self) -> None:
        """Gives back the text that made no sense. Completing the arguments would have a client run half a command."""
        self._reader.rewind()
        self.arguments.closers.clear()

    def _write(self, text: str) -> None:
        self._pass_on(CallArguments(text))

    def _pass_on(self, part: Part) -> None:
        self._reader.mark()
        if self._parallel or self.count == 1:
            self._emit(part)
