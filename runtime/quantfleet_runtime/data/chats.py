"""A language model's rows: a text, or a chat in one of the layouts that fine-tuning tools read."""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

from quantfleet_runtime.data import cells
from quantfleet_runtime.data.table import Table, Unreadable, is_blank, simplified

_TURNS = ("messages", "conversations", "conversation", "chat", "dialog", "dialogue", "turns")
_EXCHANGES = (
    *(("prompt", "completion"), ("prompt", "response"), ("prompt", "chosen"), ("prompt", "output")),
    *(("instruction", "output"), ("instruction", "response"), ("question", "answer")),
    *(("question", "response"), ("query", "response"), ("input", "output")),
)
_EXTRAS = {"system": ("system", "systemprompt"), "tools": ("tools",), "detail": ("input", "context")}
COLUMN_NAMES = {*_TURNS, *(name for pair in _EXCHANGES for name in pair)}
_ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "bot", "model", "function_call"), "assistant"),
    **dict.fromkeys(("tool", "function", "observation", "ipython"), "tool"),
}

Message = dict[str, Any]


@dataclass(frozen=True)
class Chat:
    messages: list[Message]
    """As chat templates take them: role, content as a text, and perhaps tool_calls."""
    tools: list[Any] | None


def chat_columns(table: Table, written: Mapping[str, str]) -> dict[str, str]:
    """By role, given the columns that the manifest names. Empty if the rows are not chats."""
    if "text" in written:
        return {}
    names = {simplified(column): column for column in table.columns}
    found = dict(written)
    if not found:
        exchange = next((pair for pair in _EXCHANGES if set(pair) <= names.keys()), None)
        turns = [names[name] for name in _TURNS if name in names and _holds_turns(table, names[name])]
        if not turns and not exchange:
            turns = [column for column in table.columns if _holds_turns(table, column)]
        if turns:
            found = {"messages": turns[0]}
        elif exchange:
            found = {"prompt": names[exchange[0]], "completion": names[exchange[1]]}
        else:
            return {}
    for role, spellings in _EXTRAS.items():
        free = [names[name] for name in spellings if name in names and names[name] not in found.values()]
        if free and (role != "detail" or "prompt" in found):
            found[role] = free[0]
    return found


def _holds_turns(table: Table, column: str) -> bool:
    return any(is_chat(cells.structured(cell)) for cell in table.values(column))


def is_chat(value: Any) -> bool:
    first = value[0] if isinstance(value, list) and value else None
    return isinstance(first, dict) and not {"role", "from"}.isdisjoint(map(str.lower, map(str, first)))


def _messages(cell: Any) -> list[Message]:
    turns = cells.structured(cell)
    if not isinstance(turns, list) or not turns or not all(isinstance(turn, dict) for turn in turns):
        raise Unreadable("holds no list of turns")
    messages = [_message({str(key).lower(): value for key, value in turn.items()}) for turn in turns]
    if not any(message["content"] or "tool_calls" in message for message in messages):
        raise Unreadable("has only empty turns")
    return messages


def _message(turn: Mapping[str, Any]) -> Message:
    speaker = turn.get("role") or turn.get("from")
    if (role := _ROLES.get(str(speaker).strip().lower())) is None:
        raise Unreadable(f"has a turn from {speaker!r}, who is not system, user, assistant or tool")
    if not turn.keys() & {"content", "value", "text", "tool_calls"}:
        raise Unreadable("has a turn with no content")
    content = next((turn[key] for key in ("content", "value", "text") if turn.get(key) is not None), None)
    if isinstance(content, list):
        if not all(isinstance(part, dict) and isinstance(part.get("text"), str) for part in content):
            raise Unreadable("has a turn with a part that is not text")
        content = "\n".join(part["text"] for part in content)
    message: Message = {"role": role, "content": _optional(content)}
    message |= {key: turn[key] for key in ("name", "tool_call_id") if turn.get(key)}
    if reasoning := _optional(turn.get("reasoning_content")):
        message["reasoning_content"] = reasoning
    if calls := turn.get("tool_calls"):
        message["tool_calls"] = _calls(calls)
    return message


def _calls(calls: Any) -> list[Message]:
    """OpenAI writes the arguments as a JSON text, and templates want them parsed."""
    try:
        functions = [call.get("function", call) for call in calls]
        return [
            {
                **call,
                "function": {"name": str(f["name"]), "arguments": cells.structured(f.get("arguments", {}))},
            }
            for call, f in zip(calls, functions, strict=True)
        ]
    except (AttributeError, KeyError, TypeError):
        raise Unreadable("has a tool call with no function name") from None


def _optional(cell: Any) -> str:
    return "" if is_blank(cell) else cells.text(cell)


def _as_json(value: Any) -> str:
    return json.dumps(value, default=str)


def _turns_as(role: str, cell: Any) -> str:
    turns = cell if is_chat(cells.structured(cell)) else [{"role": role, "content": cells.text(cell)}]
    return _as_json(_messages(turns))


def _tools(cell: Any) -> str:
    tools = cells.structured(cell)
    return _as_json(tools) if isinstance(tools, list) and tools else ""


BY_ROLE: dict[str, Callable[[Any], str]] = {
    "messages": lambda cell: _as_json(_messages(cell)),
    "prompt": partial(_turns_as, "user"),
    "completion": partial(_turns_as, "assistant"),
    "system": _optional,
    "detail": _optional,
    "tools": _tools,
}
"""Turns travel as JSON, because a sample's values are texts."""


def content_of(inputs: Mapping[str, Any]) -> str | Chat:
    if "text" in inputs:
        return str(inputs["text"])
    messages: list[Message] = json.loads(inputs.get("messages") or inputs["prompt"])
    if inputs.get("detail"):
        messages[-1]["content"] += f"\n\n{inputs['detail']}"
    if "completion" in inputs:
        answer = json.loads(inputs["completion"])
        # Preference data often repeats the prompt at the start of the chosen chat.
        messages = messages + answer if answer[0]["role"] == "assistant" else answer
    if inputs.get("system") and messages[0]["role"] != "system":
        messages.insert(0, {"role": "system", "content": inputs["system"]})
    return Chat(messages, json.loads(inputs["tools"]) if inputs.get("tools") else None)
