"""Conversations: chat templates, tool calls and reasoning. These names are the only way in.

`probe` learns a model's `formats` from its chat template, and `markers` its end tokens. `templates`
renders each prompt, which gives a `Layout`. `grammar` holds the model to that, and `regions`,
`channels` and `calls` read it back. Both sides go by the same delimiters, so whatever is read as a
call was written under its tool's schema.
"""

from .budget import with_budget
from .calls import calls_in
from .formats import ChatFormat, Layout
from .grammar import response_grammar
from .leeway import with_leeway
from .markers import probe_markers
from .parts import PICTURE, PictureMarkup
from .probe import probe_format
from .regions import stages_for, stop_stages
from .templates import IN_PLACE, ChatOptions, Conversation, Message, check_options, render
from .tools import (
    MOST_TOOLS,
    CalledFunction,
    ChatParameters,
    EarlierCall,
    Function,
    ToolCall,
    ToolName,
    new_call_id,
    toolbox,
)

__all__ = [
    "IN_PLACE",
    "MOST_TOOLS",
    "PICTURE",
    "CalledFunction",
    "ChatFormat",
    "ChatOptions",
    "ChatParameters",
    "Conversation",
    "EarlierCall",
    "Function",
    "Layout",
    "Message",
    "PictureMarkup",
    "ToolCall",
    "ToolName",
    "calls_in",
    "check_options",
    "new_call_id",
    "probe_format",
    "probe_markers",
    "render",
    "response_grammar",
    "stages_for",
    "stop_stages",
    "toolbox",
    "with_budget",
    "with_leeway",
]
