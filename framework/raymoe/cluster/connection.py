"""Connects this process to a Ray cluster quietly, and puts back the process-wide state that Ray changes."""

import contextlib
import logging
import os
import signal
import socket
import threading
from collections.abc import Iterator, MutableMapping
from typing import Any

import ray
from ray._private import ray_constants, services
from ray._raylet import AuthenticationTokenLoader, Config  # type: ignore[attr-defined]

from raymoe.config import ConfigError
from raymoe.signals import Interrupted


@contextlib.contextmanager
def connect(address: str, credentials: dict[str, str]) -> Iterator[None]:
    on_loopback = address != "auto" and _reach(address).startswith(("127.", "::1"))
    if ray.is_initialized():
        if address != "auto":
            raise ConfigError("This process is already connected to Ray. Set cluster.address=auto to use that cluster.")
        yield
        return
    if not services.find_node_ids():  # Ray would look for a minute, and not say for what
        raise ConfigError(
            f"Cannot join the Ray cluster at cluster.address={address}: none of its nodes is this machine."
            " Run the command on one, or send it with `launch submit`."
        )
    constants = {
        "ENABLE_RAY_CLUSTER": ray_constants.ENABLE_RAY_CLUSTER and not on_loopback,  # or Ray dials the outward address
        "RAY_ENABLE_UV_RUN_RUNTIME_ENV": False,  # under `uv run`, Ray would upload the working folder, runs and all
        "NUM_REDIS_GET_RETRIES": 2,
        "RAY_DISABLE_FAILURE_SIGNAL_HANDLER": True,  # it aborts the process 3 s after SIGTERM, in the midst of the save
    }
    # For Ray Jobs it names a dashboard, which `ray.init` would take for the head.
    no_dashboard = {"RAY_ADDRESS": ""} if os.environ.get("RAY_ADDRESS", "").startswith(("http:", "https:")) else {}
    with (
        _replaced(os.environ, credentials | no_dashboard),
        _replaced(vars(ray_constants), constants),
        # Ray prints its own account of a dead worker, whatever log_to_driver says. The supervisor gives a shorter one.
        _replaced(vars(ray._private.worker), {"print_to_stdstream": lambda *_, **__: None}),
    ):
        try:
            _init(address)
            yield
        finally:
            with _keeping_sigterm():
                ray.shutdown()


def _reach(address: str) -> str:
    """The address's IP. Ray would retry a closed port for minutes."""
    host, _, port = address.rpartition(":")
    if "/" in host or not host or not port.isdecimal() or int(port) > 65_535:
        raise ConfigError(f"cluster.address={address} must be auto, or the head's host:port, as `ray start` prints it.")
    try:
        with socket.create_connection((host.strip("[]"), int(port)), timeout=5) as probe:
            return probe.getpeername()[0]
    except (OSError, UnicodeError) as error:
        raise ConfigError(
            f"No Ray cluster answers at cluster.address={address} ({error}). Leave the key out to start a private one."
        ) from None


def _init(address: str) -> None:
    Config.initialize("")  # Ray reads the mode and the token once for each process, unless it is told to forget them
    AuthenticationTokenLoader.instance().reset_cache()
    try:
        with _keeping_sigterm(), _muted_stderr():
            ray.init(address, logging_level=logging.CRITICAL, log_to_driver=False)
    except (ConnectionError, RuntimeError, ValueError, ray.exceptions.RayError) as error:
        reason = str(error).strip().partition("\n")[0]
        if isinstance(error, ray.exceptions.AuthenticationError):
            reason = (
                "the token is missing or wrong. Set RAY_AUTH_MODE=token, and RAY_AUTH_TOKEN to the head's."
                " If it has none, set RAY_AUTH_MODE=disabled."
            )
        elif isinstance(error, ValueError) and address == "auto" and os.environ.get("RAY_ADDRESS"):
            reason = "RAY_ADDRESS is not a head's host:port. Correct it, or unset it."
        elif isinstance(error.__cause__, RuntimeError):
            reason = "it must be the head's own port (6379 by default), and this machine must be one of its nodes."
        raise ConfigError(f"Cannot join the Ray cluster at cluster.address={address}: {reason}") from error


@contextlib.contextmanager
def _muted_stderr() -> Iterator[None]:
    """Ray's C++ logs each failed attempt there, whatever the logging level."""
    stderr = os.dup(2)
    try:
        with open(os.devnull, "w") as nowhere:
            os.dup2(nowhere.fileno(), 2)
        yield
    finally:
        os.dup2(stderr, 2)
        os.close(stderr)


@contextlib.contextmanager
def _keeping_sigterm() -> Iterator[None]:
    handler = signal.getsignal(signal.SIGTERM)
    try:
        yield
    except SystemExit as ending:  # Ray's own handler exits with the signal's number
        raise Interrupted(signal.SIGTERM) if ending.code == signal.SIGTERM else ending from None
    finally:
        if threading.current_thread() is threading.main_thread() and handler is not None:
            signal.signal(signal.SIGTERM, handler)


@contextlib.contextmanager
def _replaced(mapping: MutableMapping[str, Any], values: dict[str, Any]) -> Iterator[None]:
    before = {name: mapping[name] for name in values if name in mapping}
    mapping.update(values)
    try:
        yield
    finally:
        for name in values:
            mapping.pop(name, None)
        mapping.update(before)
