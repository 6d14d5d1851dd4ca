"""pyarrow's clients for S3 and Google Cloud Storage, set up from the environment and kept supplied with keys."""

import configparser
import functools
import os
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from typing import Any, TypeVar

from raymoe.config import ConfigError
from raymoe.output import tell

T = TypeVar("T")
AWS_KEYS = ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN")
RETRIES = 10  # S3's library waits 0 s, 0.05 s and then twice as long each time, which makes 26 s


def client(scheme: str, patient: bool = True) -> Any:
    """A new one whenever its settings change, so keys that a helper has rewritten are used at once."""
    settings = frozenset(item for item in os.environ.items() if item[0].startswith(("AWS_", "GOOGLE_", "CLOUD_")))
    keys = os.path.expanduser(os.environ.get("AWS_SHARED_CREDENTIALS_FILE") or "~/.aws/credentials")
    return _connect(scheme, patient, settings, os.stat(keys).st_mtime_ns if os.path.isfile(keys) else None)


def ask(scheme: str, path: str, request: Callable[[Any], T]) -> T:
    """`request(client)`, and once more if it failed and there are newer keys."""
    first = client(scheme)
    try:
        return request(first)
    except FileNotFoundError:
        raise
    except OSError:
        _drop_expired_keys(scheme, path)
        if (second := client(scheme)) is first:
            raise
    return request(second)


def has_keys_that_expire(scheme: str) -> bool:
    """The AWS library renews those of a provider by itself. Those in the environment hide every provider."""
    return scheme == "s3" and bool(os.environ.get("AWS_SESSION_TOKEN"))


def advice(scheme: str, error: OSError) -> str:
    if scheme == "gs":
        return "Check the network, and GOOGLE_APPLICATION_CREDENTIALS or `gcloud auth application-default login`."
    if "NETWORK_CONNECTION" in str(error):
        return "Check AWS_ENDPOINT_URL and the network."
    keys = "Check that AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY and AWS_REGION are set, and right for this bucket."
    return keys + " A store that wants the bucket in its host name needs AWS_S3_ADDRESSING_STYLE=virtual." * bool(
        _endpoint()
    )


def _drop_expired_keys(scheme: str, path: str) -> None:
    """A listing tells, since the refusal of a HEAD request has no text."""
    from pyarrow.fs import FileSelector

    try:
        if has_keys_that_expire(scheme):
            client(scheme, patient=False).get_file_info(FileSelector(path, allow_not_found=True))
    except OSError as error:
        if "expired" in str(error).lower() and any([os.environ.pop(name, None) for name in AWS_KEYS]):  # noqa: C419
            tell("AWS_SESSION_TOKEN has expired. Going on with this machine's profile or role, if it has one.")


@functools.lru_cache(maxsize=4)
def _connect(scheme: str, patient: bool, *_settings: object) -> Any:
    """The libraries find the keys and the region by themselves, but not the endpoint or the style of address."""
    from pyarrow import fs

    if scheme == "gs":
        is_emulated = bool(os.environ.get("CLOUD_STORAGE_EMULATOR_ENDPOINT"))  # it goes there, but would want keys
        patience = timedelta(seconds=36 if patient else 4)  # its own is 15 minutes
        return fs.GcsFileSystem(anonymous=is_emulated, retry_time_limit=patience)
    return fs.S3FileSystem(
        endpoint_override=_endpoint(),
        force_virtual_addressing=_addressing_style() == "virtual",
        # The standard strategy has a quota of 100 retries, which pyarrow never refills. A long run would use it up.
        retry_strategy=fs.AwsDefaultS3RetryStrategy(RETRIES) if patient else fs.AwsStandardS3RetryStrategy(2),
        connect_timeout=3,
        request_timeout=20 if patient else 10,  # of silence. All the tries fit in the default cluster.timeout_s
        allow_delayed_open=True,  # a small file then takes one request, not three
    )


def _endpoint() -> str | None:
    given = os.environ.get("AWS_ENDPOINT_URL_S3") or os.environ.get("AWS_ENDPOINT_URL") or _in_profile("endpoint_url")
    return given.rstrip("/") if given else None


def _addressing_style() -> str:
    style = os.environ.get("AWS_S3_ADDRESSING_STYLE") or _in_profile("addressing_style") or "auto"
    if style not in ("auto", "path", "virtual"):
        raise ConfigError(f"AWS_S3_ADDRESSING_STYLE or the profile's addressing_style is {style}. Use path or virtual.")
    return style


def _in_profile(name: str) -> str | None:
    """From AWS's config file, where it stands in the profile, or indented under its `s3 =`."""
    parser, profile = configparser.RawConfigParser(strict=False), os.environ.get("AWS_PROFILE") or "default"
    with suppress(configparser.Error, KeyError, UnicodeError):
        parser.read(os.path.expanduser(os.environ.get("AWS_CONFIG_FILE") or "~/.aws/config"))
        section = parser[f"profile {profile}" if f"profile {profile}" in parser else profile]
        nested = (line.partition("=") for line in section.get("s3", "").splitlines())
        return {key.strip(): value.strip() for key, _, value in nested}.get(name) or section.get(name)
    return None
