"""Reads one KEY=VALUE as a user means it: refuses what Hydra would explain badly, and quotes what it would misread."""

import contextlib
import importlib.util
import re
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Glob, Override, Quote, QuotedString
from hydra.errors import HydraException

from raymoe.config import Config, ConfigError
from raymoe.config.keys import AUTO, unknown_key, value_types

KEYS = dict(Config.declared_keys())
SECTIONS = {name.rsplit(".", depth)[0] for name in KEYS for depth in range(1, name.count(".") + 1)}
MAPPINGS = [name for name, field in KEYS.items() if dict in value_types(field)]  # keys whose inner keys are the user's
ONE_FOR_A_SWEEP = ("run.dir", "cluster.address")
MAX_NESTING = 32

_QUOTED = r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\""""
_SWEEP_FUNCTION = r"(choice|glob|range|interval|sort|shuffle|tag|str)\(.*\)"


def checked(override: str, presets: dict[str, Any], sweeping: bool = False) -> str:
    """The override in Hydra's grammar. With `sweeping`, a comma in the value of a text key separates values."""
    left, equals, value = override.partition("=")
    key = left.lstrip("+")
    if re.search(r"://[^/@:,]*(:[^@]*)?@|://.*\?.*=", override) and not key.startswith("hydra.sweeper.storage"):
        name = key if key in KEYS else "A value"  # and not the URL, which would carry the secret into logs and names
        raise ConfigError(
            f"{name} is a URL with keys or a query in it. Give keys by the environment, as in AWS_SECRET_ACCESS_KEY."
        )
    if not (key and equals):
        raise ConfigError(
            f"Cannot read {override!r}. Write KEY=VALUE with no spaces around =, as in train.steps=100."
            " A file goes after --config-name."
        )
    if key.startswith(("hydra.", "hydra/")):
        return _for_hydra(key, override, sweeping)
    if any(f"{key}.".startswith(f"{name}.") for name in MAPPINGS):
        left = f"++{key}"
    elif key in presets and not value.startswith(("{", "[")):
        return f"{left}={_presets(key, value, presets[key], sweeping)}"
    elif key in SECTIONS and not value.startswith("{"):
        inside = [name for name in KEYS if name.startswith(f"{key}.")]
        raise ConfigError(f"{key} is a section. Set one of its keys: {', '.join(inside)}.")
    elif key not in KEYS and key not in SECTIONS:
        raise unknown_key(key, [*KEYS, *presets])
    elif key in KEYS and str in value_types(KEYS[key]):
        has_choices = bool(KEYS[key].metadata["choices"])  # none of which holds a comma
        value = _text(value, has_choices or (sweeping and key not in ONE_FOR_A_SWEEP))
    _refuse_several(parsed(f"{left}={value}"), override, sweeping)
    return f"{left}={value}"


def parsed(override: str) -> Override:
    depth = 0
    for bracket in re.findall(r"[][(){}]", re.sub(_QUOTED, "", override)):
        depth += 1 if bracket in "[({" else -1
        if depth > MAX_NESTING:
            raise ConfigError(f"The value of {override.partition('=')[0]} nests more than {MAX_NESTING} deep.")
    try:
        return OverridesParser.create().parse_overrides([override])[0]
    except HydraException:
        advice = " Inside brackets, put text in quotes, as in [{path:'données.txt'}]." if "[" in override else ""
        raise ConfigError(f"Cannot read the value in {override.lstrip('+')}.{advice}") from None


def typed(key: str, value: Any, keys: dict[str, Any] = KEYS) -> Any:
    """The value as its key's type, where nothing is lost: 1e3 steps are 1000, None is null, and BF16 is bf16."""
    types = value_types(keys[key]) if key in keys else []
    if value == "None" and type(None) in types:
        return None
    if key in keys and isinstance(value, str) and value.lower() in keys[key].metadata["choices"]:
        return value.lower()
    if key in keys and isinstance(value, str) and value.lower() == AUTO == keys[key].default:
        return AUTO
    if (int in types or float in types) and type(value) not in types and type(value) in (int, float, str):
        with contextlib.suppress(ValueError, OverflowError):
            number = float(value)
            if float in types:
                return number
            if number.is_integer() and abs(number) < 2**53:
                return int(number)
    return value


def require_optuna() -> None:
    with contextlib.suppress(ModuleNotFoundError):
        if importlib.util.find_spec("hydra_plugins.hydra_optuna_sweeper"):
            return
    raise ConfigError("Hydra's Optuna sweeper is not installed. Run: pip install 'hydra-optuna-sweeper>=1.3,<1.4'")


def _text(value: str, several: bool) -> str:
    """To Hydra, `007` is a number, and a path with a comma, a bracket or an accent is an error."""
    if several and re.fullmatch(_SWEEP_FUNCTION, value):
        return value
    items = [value]
    if several:  # commas inside quotes or ${...} do not separate
        items = re.findall(rf"(?:^|,)\s*((?:{_QUOTED})(?=,|$)|(?:\$\{{[^}}]*\}}|[^,])*)", value)
    return ",".join(
        item if re.fullmatch(f"null|{_QUOTED}", item) else QuotedString(item, Quote.single).with_quotes()
        for item in items
    )


def _presets(group: str, value: str, known: dict[str, Any], sweeping: bool) -> str:
    if value in known:
        if known[value].suffix != ".yaml":
            raise ConfigError(f"Hydra needs the name of the preset {known[value]} to end in .yaml. Rename it.")
        return QuotedString(value, Quote.single).with_quotes()
    override = parsed(f"{group}={value}")
    _refuse_several(override, f"{group}={value}", sweeping)
    chosen = override.value()
    if isinstance(chosen, Glob):
        names = chosen.filter(list(known)) or [value]
    else:
        names = list(override.sweep_string_iterator()) if override.is_choice_sweep() else [value]
    for name in names:
        if name.strip("'\"") not in known:
            raise ConfigError(f"Unknown preset {group}={name}. The presets are: {', '.join(known)}.")
    return f"choice({','.join(names)})" if override.is_sweep_override() else value


def _for_hydra(key: str, override: str, sweeping: bool) -> str:
    if not key.startswith(("hydra/sweeper", "hydra.sweeper.")):
        raise ConfigError(
            f"{key} has no effect here: of Hydra's own keys, only hydra/sweeper and hydra.sweeper.* do."
            " Files go to run.dir, and trials run on the cluster that cluster.* describes."
        )
    if not sweeping:
        raise ConfigError(f"{key} belongs to a sweep. Start one with `launch train -m`.")
    if parsed(override).is_sweep_override():
        raise ConfigError(f"{override} gives several values, and the sweeper's own keys take one.")
    return override


def _refuse_several(override: Override, as_typed: str, sweeping: bool) -> None:
    if override.is_sweep_override() and not sweeping:
        raise ConfigError(f"{as_typed} gives several values, and a run takes one. `launch train -m` sweeps over them.")
