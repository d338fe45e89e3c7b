"""GLM: a name, and a pair of elements for each argument. From 4.7 on there are no line ends between them."""

import re

from ktray.chat.calls.call_format import CallFormat, Layout
from ktray.chat.calls.headed import read_headed
from ktray.chat.calls.tags import Tags

FORMAT = CallFormat(
    re.compile("<arg_key>"),
    Layout(
        "<tool_call>",
        "\n",
        "</tool_call>",
        separator="\n",
        tags=Tags("<arg_key>", "</arg_key>\n<arg_value>", "</arg_value>\n"),
    ),
    read_headed,
    openers=("<tool_call>",),
    markers=("<tool_call>", "</tool_call>", "<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>"),
    dialects={
        "</arg_key><arg_value>": Layout(
            "<tool_call>", "", "</tool_call>", tags=Tags("<arg_key>", "</arg_key><arg_value>", "</arg_value>")
        )
    },
)
