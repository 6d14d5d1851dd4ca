"""`launch COMMAND [KEY=VALUE ...]`: builds the config, runs the command, and reports a mistake in one message."""

import argparse
import contextlib
import importlib
import io
import signal
import sys
from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path
from typing import NoReturn, TypeVar

from raymoe.config import ConfigError, RaymoeError
from raymoe.config.keys import Section, did_you_mean
from raymoe.config.overrides import parse_overrides
from raymoe.config.yaml import to_yaml
from raymoe.output import escaped, escaping_stdout, expendable_output, write
from raymoe.signals import Interrupted, Signals
from raymoe_launch import plan
from raymoe_launch.compose import compose
from raymoe_launch.reference import help_text, key_entries

# Each is a module of this package, imported only when it is chosen. It has `main(arguments)`, or else `run(config)`.
TAKE_A_CONFIG = ("train", "data", "gradcheck", "plan", "doctor")
ESCAPE_THEIR_OWN = {"train", "data", "generate"}  # they draw in colour, or choose their encoding
COMMANDS = {
    "train": "Trains a model, or with -m a sweep. The same command again goes on from the newest checkpoint.",
    "data": "Shows what a training with the same keys would read and learn. It starts no worker.",
    "gradcheck": "Shrinks the config, and checks its gradients in fp64 on the configured workers.",
    "plan": "Predicts memory, traffic and step time on a named GPU, and suggests a layout that fits.",
    "doctor": "Checks a cluster before a long run, and names the node at fault.",
    "submit": "Sends a training to a running cluster through Ray Jobs, and detaches.",
    "status": "Says how submitted jobs are doing.",
    "logs": "Prints a submitted job's output.",
    "stop": "Stops a submitted job, which saves first.",
    "eval": "Measures a run's loss and perplexity.",
    "generate": "Samples text from a run, or has it answer a chat.",
    "export": "Writes a run as a Hugging Face model.",
    "report": "Writes one HTML page on a run or a sweep.",
}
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


def main(arguments: Sequence[str] | None = None) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # as stderr does, for a locale that lacks a user's letters
    words = list(sys.argv[1:] if arguments is None else arguments)
    is_plain = ESCAPE_THEIR_OWN.isdisjoint(words[:1]) and {"-h", "--help"}.isdisjoint(words)
    try:
        with Signals(), escaping_stdout() if is_plain else contextlib.nullcontext():
            _dispatch(words)
    except KeyboardInterrupt as interrupt:
        return 128 + (interrupt.number if isinstance(interrupt, Interrupted) else signal.SIGINT)
    except BrokenPipeError:
        return 128 + signal.SIGPIPE
    except MemoryError as error:
        write(sys.stderr, f"Error: Out of memory. Lower train.micro_batch or model.seq_len. {error}".rstrip() + "\n")
        return 1
    except (RaymoeError, OSError) as error:
        write(sys.stderr, f"Error: {escaped(str(error))}\n")
        return 2 if isinstance(error, ConfigError) else 1
    return 0


def _dispatch(arguments: list[str]) -> None:
    name = arguments[0] if arguments else "--help"
    if name in ("-h", "--help"):
        commands = "\n".join(f"  {command:<10} {summary}" for command, summary in COMMANDS.items())
        print(f"usage: launch COMMAND [KEY=VALUE ...]\n\n{commands}\n\n`launch COMMAND --help` lists presets and keys.")
    elif name == "--version":
        print(f"raymoe {version('raymoe')}")
    elif name in TAKE_A_CONFIG:
        _run(name, arguments[1:])
    elif name in ("status", "logs", "stop"):
        getattr(importlib.import_module("raymoe_launch.jobs"), name)(arguments[1:])
    elif name in COMMANDS:
        importlib.import_module(f"raymoe_launch.{name}").main(arguments[1:])
    else:
        raise ConfigError(f"Unknown command {name}.{did_you_mean(name, COMMANDS)} The commands: {', '.join(COMMANDS)}.")


def _run(name: str, arguments: list[str]) -> None:
    parser = config_parser(name, COMMANDS[name], (plan.help_text() if name == "plan" else "") + help_text(name))
    parser.add_argument("--cfg", action="store_true", help="print the resolved config, and exit")
    if name == "train":
        parser.add_argument("--multirun", "-m", action="store_true", help="sweep over keys that are given as KEY=A,B")
    if name == "data":
        parser.add_argument("--rows", type=int, default=2, metavar="N", help="how many rows to print (default: 2)")
    options = parser.parse_intermixed_args(arguments)
    with expendable_output() if name == "train" and not options.cfg else contextlib.nullcontext():
        _run_with(name, options)


def _run_with(name: str, options: argparse.Namespace) -> None:
    overrides = [word for word in options.overrides if not (options.cfg and word == "job")]  # Hydra's `--cfg job`
    if name == "train" and options.multirun:
        if options.cfg:
            raise ConfigError("--cfg prints one config, and -m makes many. Leave -m out, and give each key one value.")
        return importlib.import_module("raymoe_launch.sweep").run(overrides, options.config_dir, options.config_name)
    if name == "plan" and not options.cfg:  # it has keys of its own, and takes a layout that does not divide yet
        return plan.run(overrides, options.config_dir, options.config_name)
    config = compose(overrides, options.config_dir, options.config_name)
    if options.cfg:
        print(to_yaml(importlib.import_module("raymoe.run.folder").preview_with_data(config)), end="")
    elif name == "data":
        importlib.import_module("raymoe_launch.data").run(config, options.rows)
    else:
        importlib.import_module(f"raymoe_launch.{name}").run(config)


def config_parser(command: str, description: str, epilog: str) -> Parser:
    parser = Parser(command, description, epilog)
    parser.add_argument(
        "--config-dir", "-cd", type=Path, metavar="DIR", help="a folder of your own presets and configs"
    )
    parser.add_argument("--config-name", "-cn", metavar="NAME", help="start from NAME.yaml, in DIR or else here")
    return parser


def parse_options(schema: type[Options], command: str, arguments: Sequence[str]) -> Options:
    """The schema's docstring opens the command's `--help`."""
    keys = dict(schema.declared_keys())
    parser = Parser(command, schema.__doc__ or "", "\n".join(["keys, with their defaults:", *key_entries(keys)]))
    return schema.from_flat(parse_overrides(parser.parse_args(arguments).overrides, keys))
