"""Reads KEY=VALUE, for every command. Values are written as for Hydra, or as JSON, and no library is needed."""

import contextlib
import dataclasses
import json
import re
from collections.abc import Iterable, Mapping
from decimal import Decimal
from typing import Any

from raymoe.config.errors import ConfigError
from raymoe.config.keys import AUTO, unknown_key, value_types
from raymoe.config.targets import TARGET

Keys = Mapping[str, dataclasses.Field[Any]]  # by dotted name, as `Section.declared_keys` gives them
MAX_NESTING = 32
FLAGS = {"true": True, "yes": True, "on": True, "1": True, "false": False, "no": False, "off": False, "0": False}

_QUOTED = r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\""""
_BARE = r"""(?:\$\{[^}]*\}|\\.|[^][{}(),'"])++"""
_TOKEN = re.compile(rf"\s*({_QUOTED}|[][{{}},]|{_BARE})\s*", re.S)
_NAME = re.compile(rf"({_QUOTED}|[^][{{}}(),:'\"]+?)\s*:\s*")
_NUMBER = re.compile(r"[+-]?(((0|[1-9](_?\d)*)(\.(\d(_?\d)*)?)?|\.\d(_?\d)*)(e[+-]?\d+)?|inf|nan)", re.I)


def parse_overrides(arguments: Iterable[str], keys: Keys) -> dict[str, Any]:
    """Flat values, each of its key's type where it can be. The section that is built from them checks them."""
    values: dict[str, Any] = {}
    for name, text in map(split, arguments):
        assign(values, name, parse_value(name, text, keys), keys)
    return {name: typed(name, value, keys) for name, value in values.items()}


def split(argument: str) -> tuple[str, str]:
    """The key, without Hydra's `+` and with `a[0]` as `a.0`, and the value's text."""
    name, equals, text = argument.partition("=")
    name = re.sub(r"\[(\d+)\]", r".\1", name.lstrip("+"))
    if re.search(r"://[^/@:,]*(:[^@]*)?@|://.*\?.*=", argument):
        raise ConfigError(  # without the URL, which would carry the secret into logs and names
            f"{name if re.fullmatch('[a-z_.]+', name) else 'A value'} is a URL with keys or a query in it."
            " Give keys by the environment, as in AWS_SECRET_ACCESS_KEY."
        )
    if not (name and equals):
        raise ConfigError(f"Cannot read {argument!r}. Write KEY=VALUE with no spaces around =, as in train.steps=100.")
    return name, text


def parse_value(name: str, text: str, keys: Keys) -> Any:
    first, *others = parse_values(name, text, keys)
    if others:
        raise ConfigError(f"{name}={text} gives several values, and only `launch train -m` sweeps over them.")
    return first


def parse_values(name: str, text: str, keys: Keys, split_text: bool = False) -> list[Any]:
    """The values between commas. A text key's is taken as typed, commas too, unless it has choices or `split_text`."""
    if is_text(name, keys):
        items = [text]
        if split_text or keys[name].metadata["choices"]:  # commas inside quotes or ${...} do not separate
            items = re.findall(rf"(?:^|,)\s*((?:{_QUOTED})(?=,|$)|(?:\$\{{[^}}]*\}}|[^,])*)", text)
        return [_scalar(item) if re.fullmatch(f"null|{_QUOTED}", item) else item for item in items]
    try:
        values = _Reader(name, text).items("") or [""]
    except ConfigError:
        raise
    except ValueError:
        advice = " Inside brackets, put text in quotes, as in [{path:'a (1).txt'}]." if "[" in text else ""
        raise ConfigError(f"Cannot read the value in {name}={text}.{advice}") from None
    with contextlib.suppress(ValueError):  # in JSON, and not for Hydra, "\u00e9" is one letter
        return [json.loads(text)] if text.startswith(("[", "{")) else values
    return values


def is_text(name: str, keys: Keys) -> bool:
    return name in keys and str in value_types(keys[name])


def holder(name: str, keys: Keys) -> str | None:
    """The key itself, or the one whose mapping or list has it inside, as `train.loss` has `train.loss.alpha`."""
    containers = (key for key in keys if name.startswith(f"{key}.") and {dict, list} & {*value_types(keys[key])})
    return name if name in keys else next(containers, None)


def keys_in(section: str, keys: Keys) -> list[str]:
    return [name for name in keys if name.startswith(f"{section}.")]


def assign(values: dict[str, Any], name: str, value: Any, keys: Keys) -> None:
    """Sets a key, something inside a key's value, or a section's keys from a mapping."""
    if key := holder(name, keys):
        empty: Any = [] if list in value_types(keys[key]) else {}
        inside = name.removeprefix(key).split(".")[1:]
        if len(inside) > MAX_NESTING:
            raise ConfigError(f"The value of {key} nests more than {MAX_NESTING} deep.")
        values[key] = _updated(values.get(key) or empty, inside, value, key)
    elif not (inside := keys_in(name, keys)):
        raise unknown_key(name, keys)
    elif isinstance(value, dict):
        for inner, each in value.items():
            assign(values, f"{name}.{inner}", each, keys)
    else:
        raise ConfigError(f"{name} is a section. Set one of its keys: {', '.join(inside)}.")


def typed(name: str, value: Any, keys: Keys) -> Any:
    """The value as its key's type, where nothing is lost: 1e3 steps are 1000, None is null, and BF16 is bf16."""
    if name not in keys or type(value) not in (str, int, float, bool):
        return value
    field, word = keys[name], str(value).lower()
    types = value_types(field)
    if value == "None" and type(None) in types:
        return None
    if word in field.metadata["choices"] or word == AUTO == field.default:
        return word
    if type(value) in types:
        return value
    if bool in types:
        return FLAGS.get(word, value)
    if (int in types or float in types) and type(value) is not bool:
        with contextlib.suppress(ValueError, ArithmeticError):
            number = float(value)
            if float in types:
                return number
            if number.is_integer() and (exact := Decimal(word)) == int(exact):
                return int(exact)  # exact, unlike a float above 2**53
    return str(value) if str in types else value


def as_number(word: str) -> int | float | str:
    """The word itself, unless it is a number by Hydra's grammar, which has no octal, hexadecimal or 1:30."""
    if len(word) > 1000 or not _NUMBER.fullmatch(word):  # Python converts no more than 4,300 digits
        return word
    return int(word) if re.fullmatch(r"[\d_+-]+", word) else float(word)


def spelled(value: Any) -> str:
    """As a user would type it."""
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, separators=(",", ":"))


def _updated(old: Any, path: list[str], value: Any, name: str) -> Any:
    """A copy of `old` with the value at that path. Mappings merge, unless they name different code."""
    if path and isinstance(old, list):
        if not (path[0].isdecimal() and (index := int(path[0][:9])) <= len(old)):
            raise ConfigError(f"{name} is a list of {len(old)}, so it has no {path[0]}. Its first entry is {name}.0.")
        entry = _updated(old[index] if index < len(old) else None, path[1:], value, f"{name}.{index}")
        return [*old[:index], entry, *old[index + 1 :]]
    if path:
        if not isinstance(old, dict | None):
            raise ConfigError(f"{name}={old} is not a mapping, so it has no {path[0]}.")
        return (old or {}) | {path[0]: _updated((old or {}).get(path[0]), path[1:], value, f"{name}.{path[0]}")}
    if isinstance(old, dict) and isinstance(value, dict) and (old | value).get(TARGET) == (value | old).get(TARGET):
        return old | {inner: _updated(old.get(inner), [], each, name) for inner, each in value.items()}
    return value


class _Reader:
    """Scalars, `[lists]` and `{name: value}` mappings. It raises ValueError where the text is none of them."""

    def __init__(self, name: str, text: str) -> None:
        self._name, self._text, self._position, self._depth = name, text, 0, 0

    def items(self, end: str) -> list[Any]:
        """Up to a closing bracket, or with "" to the end of the text. A mapping's are pairs."""
        items: list[Any] = []
        while not self._takes(end):
            if items and not self._takes(","):
                raise ValueError
            items.append((_unquoted(self._take(_NAME)), self._value()) if end == "}" else self._value())
        return items

    def _value(self) -> Any:
        token = self._take(_TOKEN)
        if token in ("]", "}", ","):
            raise ValueError
        if token not in ("[", "{"):
            return _scalar(token.rstrip())
        self._depth += 1
        if self._depth > MAX_NESTING:
            raise ConfigError(f"The value of {self._name} nests more than {MAX_NESTING} deep.")
        value = self.items("]") if token == "[" else dict(self.items("}"))
        self._depth -= 1
        return value

    def _take(self, pattern: re.Pattern[str]) -> str:
        if not (match := pattern.match(self._text, self._position)):
            raise ValueError
        self._position = match.end()
        return match[1]

    def _takes(self, mark: str) -> bool:
        if not mark:
            return self._position == len(self._text)
        return self._text.startswith(mark, self._position) and bool(self._take(_TOKEN))


def _scalar(token: str) -> Any:
    if token.lower() in ("null", "true", "false"):
        return json.loads(token.lower())
    return as_number(token) if _NUMBER.fullmatch(token) else _unquoted(token)


def _unquoted(token: str) -> str:
    """As in Hydra, a backslash escapes only punctuation, and inside quotes only what comes before a quote."""
    if not token.startswith(("'", '"')):
        return re.sub(r"\\([][(){}:=, \t\\])", r"\1", token)
    return re.sub(rf"\\+{token[0]}", lambda run: "\\" * ((len(run[0]) - 1) // 2) + token[0], token[1:])[:-1]
