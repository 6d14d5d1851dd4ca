"""Refuses a mistake in how a config names the user's code, before any data is read or any worker starts."""

import json
import os
import subprocess
import sys

from raymoe.config import Config, ConfigError


def check_own_code(config: Config) -> None:
    """Imports it, and builds nothing."""
    from raymoe.moe.router import named_router
    from raymoe.train.callbacks import Callback
    from raymoe.train.loss import Loss
    from raymoe.train.parallelize import check_model_keys

    check_model_keys(config)
    named_router(config.model.moe.router)
    for target in config.own_code():
        if target.key == "optim.custom":
            target.bind("parameter_groups")
        elif not target.key.startswith("model."):
            target.bind(base=Loss if target.key == "train.loss" else Callback if "callbacks" in target.key else None)


def check_from_the_driver(config: Config) -> None:
    """For a driver whose workers share its machine. It loads no torch, so it asks a process of its own."""
    for target in config.own_code():
        target.check_is_here()
    if config.own_code() and (refusal := _refusal(json.dumps(config.flat()))):
        raise ConfigError(refusal)


def _refusal(values: str) -> str:
    if "torch" in sys.modules:
        return _answer(values)
    path = {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
    command = [sys.executable, "-P", "-m", __name__]
    done = subprocess.run(command, input=values, capture_output=True, text=True, env=os.environ | path)
    return "" if done.returncode else done.stdout.rpartition("\0")[2]


def _answer(values: str) -> str:
    try:
        check_own_code(Config.from_stored(json.loads(values)))
    except ConfigError as error:
        return str(error)
    except Exception:  # the code's own, which a worker reports in full
        pass
    return ""


if __name__ == "__main__":
    print("\0", _answer(sys.stdin.read()), sep="", end="", flush=True)  # after whatever the user's module has printed
    os._exit(0)
