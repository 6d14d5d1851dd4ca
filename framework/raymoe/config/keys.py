"""How a key is declared: its default, meaning, bounds and role stand together, and the reference is made from them."""

import dataclasses
import difflib
import enum
import math
import operator
import os
import re
import typing
from collections.abc import Iterable, Iterator, Mapping
from types import UnionType
from typing import Any, ClassVar, Self

from raymoe.config.errors import ConfigError
from raymoe.config.targets import Target

AUTO = "auto"
LARGEST = 10**18  # of a whole number, which must fit in a tensor
BOUNDS = {"at_least": operator.ge, "above": operator.gt, "at_most": operator.le, "below": operator.lt}


class Role(enum.Enum):
    """What a change of a key means for a stored run. A key has its section's role, unless it states another."""

    NEUTRAL = "how the result is computed or shown"
    MEASURE = "what `val_loss` measures"
    DATA = "decides the result, and may change if the tokens stay the same"
    FREE = "decides the result, and may change when a run resumes"
    FIXED = "may change only in a fork"
    WEIGHTS = "what the weights or moments mean, so not even a fork changes it"

    @property
    def decides_result(self) -> bool:
        return self not in (Role.NEUTRAL, Role.MEASURE)

    @property
    def is_fixed(self) -> bool:
        return self in (Role.FIXED, Role.WEIGHTS)


class Unset(int):
    """A default that gives way to the data or to another key, unlike the same number when a user sets it."""


def key(default: Any, doc: str, *, choices: tuple[str, ...] = (), role: Role | None = None, **bounds: float) -> Any:
    return dataclasses.field(default=default, metadata={"doc": doc, "choices": choices, "bounds": bounds, "role": role})


def target_key(doc: str, *, role: Role | None = None) -> Any:
    """A key that names the user's own code, by `_target_` and its arguments, or a list of such."""
    return dataclasses.field(default=None, metadata=key(None, doc, role=role).metadata | {"target": True})


def auto_key(usual: Any, doc: str, **more: Any) -> Any:
    """A key whose default depends on the run. It is `auto` until `resolved`, and `usual` if nothing else decides it."""
    return dataclasses.field(default=AUTO, metadata=key(usual, doc, **more).metadata | {"usual": usual})


def unknown_key(name: str, known: Iterable[str]) -> ConfigError:
    return ConfigError(f"Unknown key {name}.{did_you_mean(name, known) or ' `--help` lists the keys.'}")


def did_you_mean(word: str, known: Iterable[str]) -> str:
    """A sentence to append, or nothing where no name is a near miss.

    Dotted names are judged by their last part, since a long section would make all of its keys look alike.
    """

    def letters(name: str) -> str:
        return re.sub(r"[\W_]", "", name.lower())

    def likeness(one: str, other: str) -> float:
        return difflib.SequenceMatcher(None, letters(one), letters(other)).ratio()

    def is_near(name: str) -> bool:
        (section, _, typed), (its_section, _, leaf) = word.lower().rpartition("."), name.lower().rpartition(".")
        if letters(word) == letters(name) or letters(typed) == letters(leaf):
            return True
        if likeness(typed, leaf) >= 0.8:
            return section in its_section or likeness(section, its_section) >= 0.8
        is_slip = sorted(typed) == sorted(leaf) or (len(typed) == len(leaf) and sum(map(operator.ne, typed, leaf)) < 2)
        return section == its_section and (is_slip or bool(re.match(f"{re.escape(leaf)}[_-]", typed)))

    nearest = max(filter(is_near, known), key=lambda name: likeness(word, name), default=None)
    return f" Did you mean {nearest}?" if nearest else ""


@dataclasses.dataclass
class Section:
    """A group of keys that checks each key's type and bounds when it is built."""

    prefix: ClassVar[str] = ""
    role: ClassVar[Role] = Role.NEUTRAL

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            setattr(self, field.name, value := _paths_as_text(getattr(self, field.name)))
            _check(self.prefix + field.name, value, field)
        self.check_together()

    def check_together(self) -> None:
        """Refuses values that are each allowed, but not with one another."""

    @classmethod
    def declared_keys(cls) -> Iterator[tuple[str, dataclasses.Field[Any]]]:
        """Every key below this section, by its dotted name."""
        for field in dataclasses.fields(cls):
            if section := _section_type(field):
                yield from section.declared_keys()
            else:
                yield cls.prefix + field.name, field

    @classmethod
    def roles(cls) -> dict[str, Role]:
        roles: dict[str, Role] = {}
        for field in dataclasses.fields(cls):
            if section := _section_type(field):
                roles |= section.roles()
            else:
                roles[cls.prefix + field.name] = field.metadata["role"] or cls.role
        return roles

    @classmethod
    def target_keys(cls) -> list[str]:
        return [name for name, field in cls.declared_keys() if "target" in field.metadata]

    def own_code(self) -> list[Target]:
        """All of the user's own code that this section names."""
        found = []
        for field in dataclasses.fields(self):
            if _section_type(field):
                found += getattr(self, field.name).own_code()
            elif "target" in field.metadata:
                found += Target.all_of(self.prefix + field.name, getattr(self, field.name))
        return found

    def flat(self) -> dict[str, Any]:
        """Every value below this section, by its dotted name."""
        return {name: operator.attrgetter(name.removeprefix(self.prefix))(self) for name, _ in self.declared_keys()}

    @classmethod
    def auto_keys(cls) -> dict[str, Any]:
        """The keys whose default depends on the run, with their usual values."""
        return {name: field.metadata["usual"] for name, field in cls.declared_keys() if "usual" in field.metadata}

    def resolved(self) -> Self:
        """With each `auto` as the config alone decides it. A run's folder and its source have their say earlier."""
        values = self.flat()
        chosen = {name: value for name, value in self.defaults_here().items() if values[name] == AUTO != value}
        return self.with_keys(chosen) if chosen else self

    def defaults_here(self) -> dict[str, Any]:
        """What `auto` stands for beside this section's other keys."""
        values = self.auto_keys()
        for field in dataclasses.fields(self):
            if _section_type(field):
                values |= getattr(self, field.name).defaults_here()
        return values

    def with_keys(self, changes: Mapping[str, Any]) -> Self:
        """A copy with other values. Only the keys that change are checked, since the rest may be a stored run's."""
        known, changes = dict(self.declared_keys()), _paths_as_text(dict(changes))
        for name, value in changes.items():
            if name not in known:
                raise unknown_key(name, known)
            _check(name, value, known[name])
        changed = self.from_stored(self.flat() | dict(changes))
        changed._check_beside(self)
        return changed

    def _check_beside(self, before: Self) -> None:
        """Refuses what does not go together, unless it did not before the change either."""
        for field in dataclasses.fields(self):
            if _section_type(field):
                getattr(self, field.name)._check_beside(getattr(before, field.name))
        try:
            self.check_together()
        except ConfigError as error:
            try:
                before.check_together()
            except ConfigError as earlier:
                if str(earlier) == str(error):
                    return
            raise

    @classmethod
    def from_stored(cls, values: Mapping[str, Any]) -> Self:
        """As `from_flat`, for values that were accepted once: today's limits do not judge them, only their types."""
        known = dict(cls.declared_keys())
        if unknown := [name for name in values if name not in known]:
            raise ConfigError(f"It has the key {unknown[0]}, which this raymoe does not know. Upgrade it.")
        section = cls.__new__(cls)
        for field in dataclasses.fields(cls):
            if inner := _section_type(field):
                value = inner.from_stored(
                    {name: each for name, each in values.items() if name.startswith(inner.prefix)}
                )
            else:
                value = values.get(cls.prefix + field.name, field.default)
                _check_type(cls.prefix + field.name, value, field)
            setattr(section, field.name, value)
        return section

    @classmethod
    def from_flat(cls, values: Mapping[str, Any]) -> Self:
        """Builds the section from dotted names. Keys that are left out take their defaults."""
        known = dict(cls.declared_keys())
        for name in values:
            if name not in known:
                raise unknown_key(name, known)
        arguments = {}
        for field in dataclasses.fields(cls):
            if section := _section_type(field):
                inner = {name: value for name, value in values.items() if name.startswith(section.prefix)}
                arguments[field.name] = section.from_flat(inner)
            elif cls.prefix + field.name in values:
                arguments[field.name] = values[cls.prefix + field.name]
        return cls(**arguments)


def value_types(field: dataclasses.Field[Any]) -> list[Any]:
    """The classes that a key's value may have: `list[Any] | None` gives `list` and `NoneType`."""
    options = typing.get_args(field.type) if isinstance(field.type, UnionType) else (field.type,)
    return [typing.get_origin(option) or option for option in options]


def _section_type(field: dataclasses.Field[Any]) -> type[Section] | None:
    return field.type if isinstance(field.type, type) and issubclass(field.type, Section) else None


def _paths_as_text(value: Any, levels: int = 8) -> Any:
    if levels and type(value) in (list, tuple):
        return [_paths_as_text(each, levels - 1) for each in value]
    if levels and type(value) is dict:
        return {name: _paths_as_text(each, levels - 1) for name, each in value.items()}
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _is_auto(value: Any, field: dataclasses.Field[Any]) -> bool:
    return "usual" in field.metadata and isinstance(value, str) and value == AUTO


def _check_type(name: str, value: Any, field: dataclasses.Field[Any]) -> None:
    if _is_auto(value, field) or isinstance(value, Unset):
        return
    types = value_types(field)
    if type(value) not in types and not (float in types and type(value) is not bool and isinstance(value, int | float)):
        expected = " or ".join("null" if kind is type(None) else kind.__name__ for kind in types)
        raise ConfigError(f"{name}={value!r} must be of type {expected}.")


def _check(name: str, value: Any, field: dataclasses.Field[Any]) -> None:
    _check_type(name, value, field)
    if value is None or _is_auto(value, field):
        return
    if isinstance(value, float) and not math.isfinite(value):
        raise ConfigError(f"{name}={value} must be a finite number.")
    if "target" in field.metadata:
        for target in Target.all_of(name, value):
            target.check_form()
    if isinstance(value, str) and "\0" in value:
        raise ConfigError(f"{name}={value!r} has a NUL character. In YAML, put a path with a \\ in single quotes.")
    if value == "":
        raise ConfigError(f"{name} is empty. Give it a value, or leave the key out.")
    if (choices := field.metadata.get("choices")) and value not in choices:
        raise ConfigError(f"{name}={value} must be one of {', '.join(choices)}.")
    for bound, limit in field.metadata.get("bounds", {}).items():
        if not BOUNDS[bound](value, limit):
            raise ConfigError(f"{name}={value} must be {bound.replace('_', ' ')} {limit}.")
    if isinstance(value, int) and value > LARGEST and name != "seed":
        raise ConfigError(f"{name}={value} must be at most {LARGEST}.")
