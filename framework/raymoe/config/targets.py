"""The user's own code, as a config names it: `_target_` and its arguments.

Reading a config imports none of it, so opening a stored run runs no code. Only `load` and `build` do.
"""

import copy
import functools
import inspect
import json
import os
import pkgutil
import re
import sys
from collections.abc import Callable
from dataclasses import dataclass
from importlib.machinery import PathFinder
from importlib.util import find_spec
from typing import Any

from raymoe.config.errors import ConfigError

TARGET = "_target_"


@dataclass(frozen=True)
class Target:
    key: str  # such as model.moe.router or train.callbacks[0]
    entry: dict[str, Any]

    @classmethod
    def all_of(cls, key: str, value: Any) -> list["Target"]:
        """Those in a key's value, which is null, one entry or a list of them."""
        if isinstance(value, list):
            return [cls(f"{key}[{index}]", entry) for index, entry in enumerate(value)]
        return [] if value is None else [cls(key, value)]

    @property
    def name(self) -> str:
        return self.entry[TARGET]

    @property
    def arguments(self) -> dict[str, Any]:
        return {name: copy.deepcopy(value) for name, value in self.entry.items() if name != TARGET}

    def __str__(self) -> str:
        return f"{self.key}.{TARGET}={self.name}"

    def check_form(self) -> None:
        if not isinstance(self.entry, dict):
            raise ConfigError(f"{self.key}={self.entry} must be a mapping, as in {{{TARGET}: module.Class}}.")
        if self.entry.get(TARGET) is None:
            raise ConfigError(f"{self.key}={self.entry} has no {TARGET}. Add {self.key}.{TARGET}=module.Class.")
        if not isinstance(self.name, str) or not re.fullmatch(r"[^\W\d]\w*(\.[^\W\d]\w*)+", self.name):
            raise ConfigError(f"{self} must be a dotted name, such as my_module.MyClass.")
        for name, value in self.entry.items():
            try:
                survives_saving = json.loads(json.dumps({name: value}, allow_nan=False)) == {name: value}
            except (TypeError, ValueError, RecursionError):
                survives_saving = False
            if not survives_saving:
                raise ConfigError(
                    f"{self.key}.{name} cannot be saved with the run. Use finite numbers, text, true, false, null,"
                    " lists, and mappings whose keys are text."
                )

    def check_is_here(self) -> None:
        """For a driver whose workers share its machine. It looks for the module, and imports nothing."""
        module = self.name.partition(".")[0]
        if not (PathFinder.find_spec(module, [os.getcwd()]) or module in sys.modules or find_spec(module)):
            raise ConfigError(f"{self}: there is no module {module} in the working folder, and none is installed.")

    def load(self, base: type | None = None) -> Callable[..., Any]:
        """With a `base`, nothing but a subclass of it is returned."""
        module, _, name = self.name.rpartition(".")
        if os.getcwd() not in sys.path:
            sys.path.append(os.getcwd())
        try:  # with a colon, since a dotted name would hide an error that its innermost module raises on import
            found = pkgutil.resolve_name(f"{module}:{name}")
        except (ImportError, AttributeError, SyntaxError) as error:
            raise ConfigError(
                f"{self} cannot be imported: {error}. Its module must be in the working folder or installed, on every"
                " node."
            ) from None
        if base and not (isinstance(found, type) and issubclass(found, base)):
            raise ConfigError(f"{self} is not a subclass of raymoe.{base.__name__}.")
        if not callable(found):
            raise ConfigError(f"{self} is not a class or a function.")
        return found

    def bind(self, *given: str, base: type | None = None, **named: Any) -> Callable[..., Any]:
        """Imports it, and fills in its arguments and the `named` ones. The caller passes those that are `given`."""
        found, arguments = self.load(base), named | self.arguments
        try:
            inspect.signature(found).bind(*given, **arguments)
        except TypeError as error:
            ours = f"({', '.join([*given, *named])}) and " if given or named else ""
            raise ConfigError(
                f"{self} cannot be built: {error}. It takes ({', '.join(inspect.signature(found).parameters)}), and is"
                f" given {ours}the other keys of {self.key}."
            ) from None
        return functools.partial(found, **arguments)
