"""Keys of a command that does not train, such as `launch generate prompt=TEXT`."""

import argparse
from collections.abc import Sequence
from typing import NoReturn, TypeVar

from raymoe.config import ConfigError
from raymoe.config.keys import Section
from raymoe.config.overrides import parse_overrides
from raymoe_launch.reference import key_entries

Options = TypeVar("Options", bound=Section)


class Parser(argparse.ArgumentParser):
    def __init__(self, command: str, description: str, epilog: str) -> None:
        super().__init__(
            prog=f"launch {command}",
            description=description,
            epilog=epilog.replace("%", "%%"),
            formatter_class=argparse.RawDescriptionHelpFormatter,
            allow_abbrev=False,
        )
        self.add_argument("overrides", nargs="*", metavar="KEY=VALUE", help="from the lists below")

    def error(self, message: str) -> NoReturn:
        raise ConfigError(f"{message}. Keys are set as KEY=VALUE, without dashes; see `{self.prog} --help`.")


def parse_options(schema: type[Options], command: str, arguments: Sequence[str]) -> Options:
    """The schema's docstring opens the command's `--help`."""
    keys = dict(schema.declared_keys())
    parser = Parser(command, schema.__doc__ or "", "\n".join(["keys, with their defaults:", *key_entries(keys)]))
    return schema.from_flat(parse_overrides(parser.parse_args(arguments).overrides, keys))
