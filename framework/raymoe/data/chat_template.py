"""Renders conversations with `transformers`' sandboxed renderer, and finds the assistant's turns in the text.

A turn is what the template adds to the prompt for it, up to its end-of-turn token. That is found on characters, since
tokens may merge across the border. Where a later turn rewrites an earlier one, that one gets a sample of its own.
"""

import contextlib
import datetime
import hashlib
import json
import re
import string
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from raymoe.config import ConfigError
from raymoe.config.keys import AUTO
from raymoe.data.conversations import ASSISTANT, Conversation, Message, function_of
from raymoe.data.json_records import DECODER
from raymoe.data.record import BadRecordError, check_characters
from raymoe.data.tokenizer import HubTokenizer, Tokenizer

LONGEST_TEXT, LONGEST_TEXTS = 1 << 22, 1 << 24  # characters of a rendered conversation, and of all its samples
MARKERS = re.compile(r"\{%[-+]?\s*generation\s*[-+]?%\}")
# Stand-ins for text, which no filter of a template alters.
SYSTEM, QUESTION, ANSWER, LAST_QUESTION, LAST_ANSWER, NAME = (f"7340{number}9181" for number in range(6))
TOOL = {"type": "function", "function": {"name": NAME, "description": NAME, "parameters": {"properties": {}}}}
WAY_OUT = "Give data.chat_template one that does, or that marks each answer with {% generation %}"

Span = tuple[int, int]


class Sample(NamedTuple):
    text: str
    spans: list[Span]  # the characters that are learned


class Rendered(NamedTuple):
    samples: list[Sample]
    spells_a_token: bool


class ChatTemplate:
    """A tokenizer's templates, on the day that `date` gives."""

    def __init__(self, tokenizer: Tokenizer, date: str = AUTO) -> None:
        texts = tokenizer.templates
        if "default" not in texts or not isinstance(tokenizer, HubTokenizer):
            raise ConfigError(
                f"Conversations need a chat template, and data.tokenizer={tokenizer.name} has no default one. Set"
                " data.chat_template to a .jinja file, or data.tokenizer to a chat model's."
            )
        self.tokenizer = tokenizer.matching_specials()
        texts = {name: texts[name] for name in ("default", "tool_use") if name in texts}
        self.date = None  # unless it asks for one
        if any("strftime_now" in text for text in texts.values()):
            self.date = datetime.date.today().isoformat() if date == AUTO else date
            texts = {name: _pinned(self.date) + text for name, text in texts.items()}
        self.digest = hashlib.sha256(json.dumps([texts, tokenizer.named_tokens], sort_keys=True).encode()).hexdigest()
        self._texts, self._specials = texts, _any_of(self.tokenizer.specials)
        self._templates: dict[str, _Template] = {}

    @property
    def end(self) -> str:
        """What ends the assistant's turn: a token, or else text."""
        return self._chosen({}).end

    @property
    def end_id(self) -> int | None:
        return self.tokenizer.id_of(self.end) if self.end in self.tokenizer.added else None

    def notices(self) -> Iterator[str]:
        if header := self._chosen({}).missing_header:
            yield (
                f"The chat template ignores add_generation_prompt. {header!r} is not learned, and `launch generate`"
                " adds it, but other programs will not: set data.chat_template to one that does."
            )
        if self.end_id is None:
            yield (
                f"The chat template ends a turn with {self.end!r}, which is no token, so only `launch generate` will"
                " stop there. Add the template's tokens with data.new_tokens."
            )

    def render(self, conversation: Conversation) -> Rendered:
        samples = self._chosen(conversation.variables).samples(conversation)
        check_characters(samples[0].text, "it")
        return Rendered(samples, any(self._specials.search(_text_of(each)) for each in conversation.messages))

    def encode(self, samples: list[Sample]) -> Iterator[tuple[list[int], np.ndarray]]:
        """Each one's ids, and which of them are learned: those with a character in a span."""
        encoded = self.tokenizer.encode_with_offsets([sample.text for sample in samples])
        for sample, (ids, offsets) in zip(samples, encoded, strict=True):
            (starts, stops), learned = np.array(offsets, np.int64).reshape(-1, 2).T, np.zeros(len(ids), bool)
            for start, stop in sample.spans:
                learned[max(stops.searchsorted(start, side="right"), 1) : starts.searchsorted(stop)] = True
            yield ids, learned

    def prompt(self, conversation: Conversation) -> list[int]:
        """The ids after which the assistant answers, as in training."""
        template = self._chosen(conversation.variables)
        text = template.prompt(template.adapted(conversation.messages), conversation.variables)
        check_characters(text, "it")
        return self.tokenizer.encode_bare([text])[0]

    def _chosen(self, variables: dict[str, Any]) -> "_Template":
        name = "tool_use" if variables.get("tools") and "tool_use" in self._texts else "default"
        if name not in self._templates:
            try:
                self._templates[name] = _Template(self._texts[name], self.tokenizer, name == "tool_use")
            except BadRecordError as error:
                raise ConfigError(f"The assistant's turns cannot be found: {error}.") from None
        return self._templates[name]


class _Template:
    """One template, and what made-up conversations show of its ways."""

    def __init__(self, text: str, tokenizer: HubTokenizer, needs_tools: bool) -> None:
        self._text, self._named, self._added = text, tokenizer.named_tokens, tokenizer.added
        self._has_markers = bool(MARKERS.search(text))
        variables = {"tools": [TOOL]} if needs_tools else {}
        talk, shown = self._find_forms(variables)
        self.end, self._after_end = _end_of_turn(shown, tokenizer)
        before = self._render(talk[:-1], variables)
        header = shown.partition(LAST_ANSWER)[0][len(before) :] if shown.startswith(before) else ""
        ignores = self._render(talk[:-1], variables, prompting=True) == before
        self.missing_header = header.rstrip(" ") if ignores and header.strip() else ""
        self._takes_json_text = self._writes_arguments(talk, f'{{"{NAME}": "{ANSWER}"}}', f'{{"{NAME}"')
        self._takes_objects = self._writes_arguments(talk, {NAME: SYSTEM + NAME}, SYSTEM + NAME)

    def _find_forms(self, variables: dict[str, Any]) -> tuple[list[Message], str]:
        """Whether it takes content as text, as parts, or both. Returns a conversation that it takes, and its text."""
        turns = [("user", QUESTION), (ASSISTANT, ANSWER), ("user", LAST_QUESTION), (ASSISTANT, LAST_ANSWER)]
        for opening in [("system", SYSTEM)], []:
            plain = [{"role": role, "content": text} for role, text in (*opening, *turns)]
            in_parts = [each | {"content": [{"type": "text", "text": each["content"]}]} for each in plain]
            as_text, as_parts = self._attempt(plain, variables), self._attempt(in_parts, variables)
            self._takes_text = LAST_ANSWER in as_text
            wanted = [LAST_ANSWER, *(text for _, text in (*opening, *turns) if text in as_text)]
            self._takes_parts = all(text in as_parts for text in wanted) and not re.search("""['"]text['"]""", as_parts)
            if self._takes_text or self._takes_parts:
                return (plain, as_text) if self._takes_text else (in_parts, as_parts)
        self._render(plain, variables)  # for its error, if it has one
        raise BadRecordError(f"the chat template does not write an answer's content. {WAY_OUT}")

    def _writes_arguments(self, talk: list[Message], arguments: object, sign: str) -> bool:
        """Whether it writes a call's arguments of this form as they are: not quoted again, nor as Python's repr."""
        call = {"id": "123456789", "type": "function", "function": {"name": NAME, "arguments": arguments}}
        text = self._attempt([*talk[:-1], talk[-1] | {"tool_calls": [call]}], {"tools": [TOOL]})
        return sign in text and f"{{'{NAME}" not in text and f"'{{\"{NAME}" not in text

    def adapted(self, messages: list[Message]) -> list[Message]:
        """As they are, but for content and arguments in a form that this template would drop or garble."""
        return [self._adapted(dict(message)) for message in messages]

    def _adapted(self, message: Message) -> Message:
        content = message.get("content")
        if isinstance(content, list) and not self._takes_parts:
            message["content"] = _text_of(message)
        elif isinstance(content, str) and not self._takes_text:
            message["content"] = [{"type": "text", "text": content}]
        if message.get("tool_calls"):
            message["tool_calls"] = list(map(self._adapted_call, message["tool_calls"]))
        return message

    def _adapted_call(self, call: dict[str, Any]) -> dict[str, Any]:
        function = dict(function_of(call))
        arguments = function.get("arguments")
        if isinstance(arguments, str) and self._takes_objects and not self._takes_json_text:
            try:
                function["arguments"] = DECODER.decode(arguments or "{}")
            except (ValueError, RecursionError):
                raise BadRecordError(f"the arguments of its call to {function['name']!r} are not JSON") from None
        elif isinstance(arguments, dict) and self._takes_json_text and not self._takes_objects:
            function["arguments"] = json.dumps(arguments, ensure_ascii=False, default=str)
        return call | {"function": function} if call.get("function") else function

    def prompt(self, messages: list[Message], variables: dict[str, Any]) -> str:
        if messages and not self.missing_header:
            return self._render(messages, variables, prompting=True)
        answered = self._render([*messages, self._adapted({"role": ASSISTANT, "content": LAST_ANSWER})], variables)
        return answered.rpartition(LAST_ANSWER)[0].rstrip(" ")

    def samples(self, conversation: Conversation) -> list[Sample]:
        messages, variables = self.adapted(conversation.messages), conversation.variables
        whole, marked = self._render_marked(messages, variables, marking=self._has_markers)
        turns = [at for at, message in enumerate(messages) if message["role"] == ASSISTANT]
        closed = [span for span in (self._closed(whole, *each) for each in marked) if span]
        known = dict(zip(turns, closed, strict=True)) if len(turns) == len(marked) == len(closed) else {}
        samples: dict[str, list[Span]] = {whole: []}
        for at in (at for at in reversed(turns) if messages[at].get("weight", 1)):
            text, (start, stop) = (whole, known[at]) if known else self._turn(messages, at, variables, whole)
            for name in (function_of(call)["name"] for call in messages[at].get("tool_calls") or ()):
                if name not in text[start:stop]:
                    raise BadRecordError(f"the chat template leaves out the call to {name!r} in its message {at + 1}")
            so_far = text[:stop]
            samples.setdefault(next((each for each in samples if each.startswith(so_far)), text), []).append(
                (start, stop)
            )
            if sum(map(len, samples)) > LONGEST_TEXTS:
                raise BadRecordError(f"its turns, each in its own sample, are over {LONGEST_TEXTS:,} characters")
        self._check_written(messages, variables, "".join(samples))
        return [Sample(*each) for each in reversed(samples.items()) if each[1]] or [Sample(whole, [])]

    def _closed(self, text: str, start: int, stop: int) -> Span | None:
        """A span that the template marked, with its end of turn, which markers often leave out."""
        if text[start:stop].rstrip().endswith(self.end):
            return start, stop
        end = text.find(self.end, stop)
        return (start, end + len(self.end)) if end >= 0 and not text[stop:end].strip() else None

    def _turn(self, messages: list[Message], at: int, variables: dict[str, Any], whole: str) -> tuple[str, Span]:
        """The text that ends with the turn, and the turn in it."""
        prompt = self.prompt(messages[:at], variables)
        text = whole if at == len(messages) - 1 else self._render(messages[: at + 1], variables)
        if not text.startswith(prompt) and at > 1 and messages[0]["role"] == "system":
            # Some write the system message only before an open question, which is how the model will meet it.
            bare = self.prompt(messages[1:at], variables)
            if text.startswith(bare) and text == self._render(messages[1 : at + 1], variables):
                text = prompt + text[len(bare) :]
        if not text.startswith(prompt):
            same = shared_length(prompt, text)
            raise BadRecordError(
                f"the chat template does not write its message {at + 1} after the prompt for it, so what to learn is"
                f" unknown: the prompt has {prompt[same:][:40]!r} where the conversation has {text[same:][:40]!r}."
                f" {WAY_OUT}"
            )
        turn = text[len(prompt) :].removesuffix(self._after_end).rstrip()
        if not turn.endswith((self.end, *self._added)):  # a call may end with a token of its own
            raise BadRecordError(f"the chat template does not end its message {at + 1} with {self.end!r}")
        return text, (len(prompt), len(prompt) + len(turn))

    def _check_written(self, messages: list[Message], variables: dict[str, Any], whole: str) -> None:
        """A template skips what it does not know, and the model would learn to answer what it was never asked."""
        if not whole.strip():
            raise BadRecordError("the chat template writes nothing for it")
        tools = [function_of(tool) for tool in variables.get("tools") or () if isinstance(tool, dict)]
        if tools and not any(str(tool.get("name")) in whole for tool in tools if isinstance(tool, dict)):
            raise BadRecordError("the chat template leaves out its tools. Give data.chat_template one that has them")
        for role in dict.fromkeys(each["role"] for each in messages if each["role"] not in ("user", ASSISTANT)):
            if not any(_text_of(each).strip() in whole for each in messages if each["role"] == role):
                marked = [each | {"content": SYSTEM} if each["role"] == role else each for each in messages]
                if SYSTEM not in self._render(self.adapted(marked), variables):  # it may only have been quoted
                    raise BadRecordError(f"the chat template leaves out its message of the role {role[:40]!r}")

    def _attempt(self, messages: list[Message], variables: dict[str, Any]) -> str:
        with contextlib.suppress(BadRecordError):
            return self._render(messages, variables)
        return ""

    def _render(self, messages: list[Message], variables: dict[str, Any], prompting: bool = False) -> str:
        return self._render_marked(messages, variables, prompting)[0]

    def _render_marked(
        self, messages: list[Message], variables: dict[str, Any], prompting: bool = False, marking: bool = False
    ) -> tuple[str, list[Span]]:
        from transformers.utils.chat_template_utils import render_jinja_template

        options = {"add_generation_prompt": prompting, "return_assistant_tokens_mask": marking}
        options |= {"continue_final_message": False}
        given: Any = self._named | variables | options | {"chat_template": self._text}
        try:
            result: Any = render_jinja_template([messages], **given)
        except Exception as error:  # a template may raise anything
            cause = " ".join(str(error).split())[:300].rstrip(".")
            raise BadRecordError(f"the chat template fails ({type(error).__name__}: {cause})") from None
        (text,), marked = result
        if len(text) > LONGEST_TEXT:
            raise BadRecordError(f"it renders to over {LONGEST_TEXT:,} characters, which is the limit. Split it")
        return text, marked[0] if marking else []


def _end_of_turn(shown: str, tokenizer: HubTokenizer) -> tuple[str, str]:
    """What ends the last answer of a made-up conversation, and what the template writes after that."""
    closing, between = shown.rpartition(LAST_ANSWER)[2], shown.partition(ANSWER)[2].partition(LAST_QUESTION)[0]
    eos = tokenizer.named_tokens.get("eos_token")
    # The EOS may close a wrapper, or close only the whole conversation, after the turn's own end.
    always = [eos] if eos and eos in closing[: shared_length(closing, between)] else []
    found = (_any_of(tokens).search(closing) for tokens in (always, tokenizer.specials, tokenizer.added))
    if not (end := next(filter(None, found), None) or re.search(r"\S+", closing)):
        raise BadRecordError(
            "the chat template writes no end-of-turn token after the last answer, so the model would never learn to"
            " stop. Give data.chat_template one that does, as with {{ eos_token }}"
        )
    return end[0], closing[end.end() :]


def shared_length(one: str, other: str) -> int:
    """Of the start that they have in common."""
    return next((at for at, pair in enumerate(zip(one, other, strict=False)) if len({*pair}) > 1), len(min(one, other)))


def _any_of(tokens: tuple[str, ...] | list[str]) -> re.Pattern[str]:
    words = sorted(filter(str.strip, tokens), key=len, reverse=True)
    return re.compile("|".join(map(re.escape, words)) or "(?!)")


def _text_of(message: Message) -> str:
    content = message.get("content", "")
    return content if isinstance(content, str) else "".join(part["text"] for part in content)


def _pinned(date: str) -> str:
    """A macro that hides the renderer's clock, which no argument can replace."""
    day = datetime.datetime.strptime(date, "%Y-%m-%d")
    codes = [f"%{flag}{letter}" for flag in ("", "-") for letter in string.ascii_letters if letter not in "sEO"]
    known = json.dumps({code: day.strftime(code) for code in codes}, ensure_ascii=False)
    return (
        "{% macro strftime_now(format) %}{% set day = " + known + " %}"
        "{% for part in format.split('%') %}{% set size = 2 if part[:1] == '-' else 1 %}"
        "{{ part if loop.first else day.get('%' + part[:size], '%' + part[:size]) + part[size:] }}"
        "{% endfor %}{% endmacro %}\n"
    )
