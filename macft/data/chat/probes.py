"""Defines the messages with which a template is probed.

Their texts are sentinels that no template or data holds, so a search of the rendered text shows what became of each.
"""

from macft.data.chat.messages import Message
from macft.json_types import JsonObject

SENTINEL = "MacftMark7"
QUESTION_TEXT = "MacftQuestion7"
ANSWER_TEXT = "MacftAnswer7"
QUESTION: Message = {"role": "user", "content": QUESTION_TEXT}
ANSWER: Message = {"role": "assistant", "content": ANSWER_TEXT}
SENTINEL_SYSTEM: Message = {"role": "system", "content": SENTINEL}
SENTINEL_ANSWER: Message = {"role": "assistant", "content": SENTINEL}


def probe_tool(name: str = "tool") -> JsonObject:
    """Returns the definition of a tool with one parameter."""
    parameters = {"type": "object", "properties": {"key": {"type": "string", "description": "A key"}}, "required": []}
    return {"type": "function", "function": {"name": name, "description": "A tool", "parameters": parameters}}


def probe_call(arguments: JsonObject | str, name: str = "tool", call_id: str = "call00001") -> JsonObject:
    """Returns a call of a tool."""
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def calling_answer(*calls: JsonObject) -> Message:
    """Returns an answer that holds only these calls."""
    return {"role": "assistant", "content": "", "tool_calls": list(calls)}


def after_question(rendered: str) -> str:
    """Returns what follows the text of `QUESTION` in a rendered chat."""
    return rendered.partition(QUESTION_TEXT)[2]
