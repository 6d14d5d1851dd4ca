"""Brings a record in OpenAI's, ShareGPT's or Alpaca's form to the messages that a chat template takes."""

from typing import Any, NamedTuple

from raymoe.data.json_records import DECODER
from raymoe.data.record import BadRecordError, Columns, Record, kind_of, names_of, text_in, value_in

MESSAGES, SHAREGPT, ALPACA = FORMS = ("messages", "conversations", "instruction")
ASSISTANT = "assistant"
ROLES = {"human": "user", "observation": "tool", "function_response": "tool"}
ROLES |= dict.fromkeys(("gpt", "chatgpt", "bot", "model", "function_call"), ASSISTANT)
MOST_MESSAGES = 1000  # the template renders all that came before each answer

Message = dict[str, Any]


class Conversation(NamedTuple):
    messages: list[Message]
    variables: dict[str, Any]  # what else the template is given, such as `tools`


def columns_for(field: str) -> Columns:
    beside = ("system", "tools", "functions", "chat_template_kwargs")
    return Columns(
        (), (field, *((*FORMS, "input", "output", "response", "history") if field in FORMS else ()), *beside)
    )


def field_among(present: set[str]) -> str | None:
    """The one that holds a conversation, of the fields that a record has."""
    whole = present if present & {"output", "response"} else present - {ALPACA}
    return next((field for field in FORMS if field in whole), None)


def conversation_in(record: Record, field: str) -> Conversation:
    if field in FORMS and record.get(field) is None:  # a source may mix the forms
        field = next((other for other in FORMS if record.get(other) is not None), field)
    given = _alpaca(record) if field == ALPACA else _parsed(value_in(record, field), list, f"its field {field!r}")
    messages = _checked_messages(given)
    if record.get("system") and messages[0]["role"] != "system":
        messages.insert(0, {"role": "system", "content": text_in(record, "system")})
    variables = dict(_parsed(record.get("chat_template_kwargs") or {}, dict, "its chat_template_kwargs"))
    for name in ("functions", "tools"):
        if tools := _parsed(record.get(name) or [], list, f"its field {name!r}"):
            variables["tools"] = [_parsed(tool, dict, f"one of its {name}") for tool in tools]
    return Conversation(messages, variables)


def _checked_messages(given: list[Any]) -> list[Message]:
    if not 0 < len(given) <= MOST_MESSAGES:
        raise BadRecordError(f"it has {len(given):,} messages, but must have 1 to {MOST_MESSAGES:,}")
    return [_message(each, f"its message {number}") for number, each in enumerate(given, 1)]


def _alpaca(record: Record) -> list[Message]:
    question = text_in(record, ALPACA)
    answer = "response" if "output" not in record and "response" in record else "output"
    if record.get("input") and (more := text_in(record, "input")).strip():
        question = f"{question}\n\n{more}" if question else more
    history = _parsed(record.get("history") or [], list, "its history")
    if not all(isinstance(pair, list) and len(pair) == 2 for pair in history):
        raise BadRecordError("its history must be a list of [question, answer] pairs")
    turns = [*history, [question, text_in(record, answer)]]
    return [
        {"role": role, "content": text} for pair in turns for role, text in zip(("user", ASSISTANT), pair, strict=True)
    ]


def _message(given: Any, named: str) -> Message:
    # As `transformers` does, since a template would print a null.
    message = {name: value for name, value in _parsed(given, dict, named).items() if value is not None}
    for ours, theirs in ("role", "from"), ("content", "value"):
        if ours not in message and theirs in message:
            message[ours] = message.pop(theirs)
    if not isinstance(role := message.get("role"), str):
        raise BadRecordError(f"{named} has no role. Its fields are {names_of(message)}")
    role = role.strip().lower()
    message["role"] = ROLES.get(role, role)
    if call := message.pop("content" if role == "function_call" else "function_call", None):
        calls = _parsed(call, list | dict, f"the call in {named}")
        calls = calls if isinstance(calls, list) else [calls]
        message["tool_calls"] = [{"type": "function", "function": each} for each in calls]
    if message.get("tool_calls"):
        message["tool_calls"] = [
            _call(each, named) for each in _parsed(message["tool_calls"], list, f"a call in {named}")
        ]
    elif "content" not in message:
        raise BadRecordError(f"{named} has no content. Its fields are {names_of(message)}")
    _check_content(message.get("content", ""), named)
    if message["role"] == ASSISTANT and message.get("weight", 1) not in (0, 1):
        raise BadRecordError(f"{named} has a weight that is neither 0 nor 1")
    return message


def function_of(call: dict[str, Any]) -> Any:
    """A tool call, or a tool, may or may not wrap its name and arguments."""
    return call.get("function") or call


def _call(given: Any, named: str) -> dict[str, Any]:
    function = function_of(call := _parsed(given, dict, f"a call in {named}"))
    if not (isinstance(function, dict) and isinstance(function.get("name"), str)):
        raise BadRecordError(f"a call in {named} names no function")
    return call


def _check_content(content: Any, named: str) -> None:
    if not isinstance(content, str | list):
        raise BadRecordError(f"the content of {named} is {kind_of(content)}, not text")
    for part in content if isinstance(content, list) else ():
        kind = part.get("type", "text") if isinstance(part, dict) else None
        if kind != "text" or not isinstance(part.get("text"), str):
            what = f"a part of type {str(kind)[:40]!r}" if kind not in (None, "text") else "a part with no text"
            raise BadRecordError(f'{named} has {what}. Only text is read, as in {{"type": "text", "text": "..."}}')


def _parsed(value: Any, kind: Any, named: str) -> Any:
    """Tables often hold nested values as JSON text."""
    if isinstance(value, str):
        try:
            value = DECODER.decode(value)
        except (ValueError, RecursionError):
            raise BadRecordError(f"{named} is text that is not JSON, but must be {_called(kind)}") from None
    if not isinstance(value, kind):
        raise BadRecordError(f"{named} is {kind_of(value)}, but must be {_called(kind)}")
    return value


def _called(kind: Any) -> str:
    return "a list" if kind is list else "an object"
