"""`python -m raymoe.train KEY=VALUE ...`, also under torchrun. It needs only torch and numpy; presets need PyYAML."""

import sys

from raymoe.config import Config, ConfigError, RaymoeError
from raymoe.config.overrides import parse_overrides, split
from raymoe.config.presets import GROUPS, with_presets
from raymoe.config.run import launched_workers
from raymoe.output import expendable_output, tell
from raymoe.run.derived_keys import derive_keys
from raymoe.signals import Signals
from raymoe.train import train


def parse(arguments: list[str]) -> Config:
    keys = dict(Config.declared_keys())
    presets = {name: text for name, text in map(split, arguments) if name in GROUPS and not text.startswith("{")}
    given = parse_overrides([word for word in arguments if split(word) not in presets.items()], keys)
    values = Config().flat() | with_presets({"cluster.workers": launched_workers(), **presets, **given}, keys)
    config = Config.from_flat(derive_keys(values, chosen=given))
    config.refuse_idle(given)
    return config


if __name__ == "__main__":
    if {"-h", "--help"} & set(sys.argv):
        print(__doc__)
        sys.exit()
    with expendable_output(), Signals():
        try:
            train(parse(sys.argv[1:]))
        except RaymoeError as error:
            tell(f"Error: {error}")
            sys.exit(2 if isinstance(error, ConfigError) else 1)
