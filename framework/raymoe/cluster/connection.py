"""Connects this process to a Ray cluster quietly, and puts back the process-wide state that Ray changes."""

import contextlib
import logging
import os
import signal
import socket
import threading
from collections.abc import Iterator, Mapping

import psutil
import ray

from raymoe.cluster import ray_internals
from raymoe.cluster.environment import variables
from raymoe.config import ConfigError
from raymoe.signals import Interrupted

DRIVER_SETTINGS = {
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",  # under `uv run`, Ray would upload the working folder, runs and all
    "RAY_NUM_REDIS_GET_RETRIES": "2",
    "RAY_DISABLE_FAILURE_SIGNAL_HANDLER": "1",  # it aborts the process 3 s after SIGTERM, in the midst of the save
}


@contextlib.contextmanager
def connect(address: str, credentials: dict[str, str]) -> Iterator[None]:
    on_loopback = address != "auto" and is_loopback(_reach(address))
    if ray.is_initialized():
        if address != "auto":
            raise ConfigError("This process is already connected to Ray. Set cluster.address=auto to use that cluster.")
        yield
        return
    # Ray would look for a minute, and not say for what.
    if not any(process.info["name"] == "raylet" for process in psutil.process_iter(["name"])):
        raise ConfigError(
            f"Cannot join the Ray cluster at cluster.address={address}: none of its nodes is this machine."
            " Run the command on one, or send it with `launch submit`."
        )
    settings = DRIVER_SETTINGS | credentials
    if on_loopback:
        settings["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"  # or Ray dials the outward address
    if os.environ.get("RAY_ADDRESS", "").startswith(("http:", "https:")):
        settings["RAY_ADDRESS"] = ""  # for Ray Jobs it names a dashboard, which `ray.init` would take for the head
    with ray_environment(settings), ray_internals.muted_errors():
        try:
            _init(address)
            yield
        finally:
            with _keeping_sigterm():
                ray.shutdown()


@contextlib.contextmanager
def ray_environment(settings: Mapping[str, str]) -> Iterator[None]:
    """Within the block, Ray goes by these variables, and by today's values of the others."""
    if os.environ.get("RAY_AUTH_TOKEN") or os.environ.get("RAY_AUTH_TOKEN_PATH"):  # older Rays would ignore it
        settings = {"RAY_AUTH_MODE": os.environ.get("RAY_AUTH_MODE", "token"), **settings}
    try:
        with variables(settings):
            ray_internals.reread_environment()
            yield
    finally:
        ray_internals.reread_environment()


def split_address(address: str) -> tuple[str, int] | None:
    host, _, port = address.rpartition(":")
    is_valid = host and "/" not in host and port.isdecimal() and int(port) <= 65_535
    return (host.strip("[]"), int(port)) if is_valid else None


def is_loopback(host: str) -> bool:
    return host.startswith(("127.", "::1", "localhost"))


def _reach(address: str) -> str:
    """The address's IP. Ray would retry a closed port for minutes."""
    if not (endpoint := split_address(address)):
        raise ConfigError(f"cluster.address={address} must be auto, or the head's host:port, as `ray start` prints it.")
    try:
        with socket.create_connection(endpoint, timeout=5) as probe:
            return probe.getpeername()[0]
    except (OSError, UnicodeError) as error:
        raise ConfigError(
            f"No Ray cluster answers at cluster.address={address} ({error}). Leave the key out to start a private one."
        ) from None


def _init(address: str) -> None:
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
            reason = (  # older Rays do not tell a refused token from these
                "it must be the head's own port (6379 by default), and this machine must be one of its nodes."
                " Or else the token is missing or wrong: RAY_AUTH_TOKEN must be the head's."
            )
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
