"""`python -m raymoe.train key=value ...`, also under torchrun. It needs only torch and numpy, so has no presets."""

import contextlib
import json
import sys
from typing import Any

from raymoe.config import Config, ConfigError, RaymoeError
from raymoe.output import expendable_output
from raymoe.run.derived_keys import derive_keys
from raymoe.signals import Signals
from raymoe.train import train
from raymoe.train.standalone import launched_workers

ROUTER = "model.moe.router"


def parse(arguments: list[str]) -> Config:
    """A list or a mapping is written in JSON."""
    text_keys = {name for name, field in Config.declared_keys() if field.type in (str, str | None)}
    values: dict[str, Any] = {"cluster.workers": launched_workers()}
    for argument in arguments:
        name, equals, text = argument.partition("=")
        if not equals:
            raise ConfigError(f"Expected key=value, not {argument}. docs/config.md lists the keys.")
        if name in ("model", "optim", "router"):
            raise ConfigError(f"{argument} is a preset, and those need `launch train`. Here, set each key.")
        value = text if name in text_keys and text != "null" else _value(name, text)
        if name.startswith(f"{ROUTER}."):
            earlier = values[ROUTER] if isinstance(values.get(ROUTER), dict) else {}
            name, value = ROUTER, earlier | {name.removeprefix(f"{ROUTER}."): value}
        values[name] = value
    return Config.from_flat(derive_keys(values, chosen=values))


def _value(name: str, text: str) -> Any:
    if text.startswith(("[", "{")):
        try:
            return json.loads(text)
        except (ValueError, RecursionError) as error:
            raise ConfigError(f'Here {name} must be JSON, with quotes as in [{{"path": "a.txt"}}]: {error}.') from None
    with contextlib.suppress(ValueError):  # the config names the type that it wanted
        return float(text) if "." in text else json.loads(text.lower())
    return text


if __name__ == "__main__":
    if {"-h", "--help"} & set(sys.argv):
        print(__doc__)
        sys.exit()
    with expendable_output(), Signals():
        try:
            train(parse(sys.argv[1:]))
        except RaymoeError as error:
            print(f"Error: {error}", file=sys.stderr)
            sys.exit(2 if isinstance(error, ConfigError) else 1)
