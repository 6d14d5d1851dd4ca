"""Packs what a training needs from this machine: its arguments, the user's configs and router, and keys."""

import dataclasses
import hashlib
import os
import re
import shlex
import sysconfig
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import yaml

from raymoe.config import ConfigError
from raymoe_launch.compose import PRESETS, find_presets
from raymoe_launch.wandb_settings import user_settings

# Only what means the same on another machine: AWS_PROFILE or WANDB_DIR would name files that are not there.
FORWARDED = (
    *("WANDB_API_KEY", "HF_TOKEN", "HF_ENDPOINT"),
    *("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN", "AWS_REGION", "AWS_DEFAULT_REGION"),
    *("AWS_ENDPOINT_URL", "AWS_ENDPOINT_URL_S3"),
)
CONFIGS = "raymoe-configs"
MAX_BYTES = 20 * 2**20
# `${oc.env:HOME}` means this machine's, as it did in the local check. Under its own name it would replace the job's.
_READS_VARIABLE = re.compile(rb"(?<!\\)(\$\{\s*oc\.env\s*:\s*['\"]?)(\w+)")
_SENT = "RAYMOE_SENT_"


@dataclasses.dataclass
class Parcel:
    entrypoint: str = ""
    files: dict[str, bytes] = dataclasses.field(default_factory=dict)
    variables: dict[str, str] = dataclasses.field(default_factory=dict)  # those that the config reads

    @property
    def digest(self) -> str:
        return hashlib.sha256(ascii(dataclasses.astuple(self)).encode()).hexdigest()[:16]

    def write(self, folder: Path) -> None:
        for name, content in self.files.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(content)

    def with_sent_variables(self, text: bytes) -> bytes:
        names = (name.decode() for _, name in _READS_VARIABLE.findall(text))
        self.variables |= {_SENT + name: os.environ[name] for name in names if name in os.environ}
        return _READS_VARIABLE.sub(rb"\1" + _SENT.encode() + rb"\2", text)


def keys() -> dict[str, str]:
    """With the user's W&B settings, since the head cannot read their files."""
    settings = {f"WANDB_{name.upper()}": value for name, value in user_settings().items()}
    return {name: os.environ[name] for name in FORWARDED if os.environ.get(name)} | settings


def pack(arguments: Sequence[str], folder: Path | None, name: str | None, modules: Iterable[str] = ()) -> Parcel:
    """`arguments` are for `launch train`, less the config's `folder` and `name`. `modules` are looked for here."""
    if name and not folder:
        folder, name = Path(name).parent, Path(name).name
    sources = {str(file): file for module in sorted(modules) for file in _code(module)}
    words = []
    if folder:
        words.append(f'--config-dir "$sent"/{CONFIGS}')
        primary = folder / (name if name.lower().endswith((".yaml", ".yml")) else f"{name}.yaml") if name else None
        sources |= {f"{CONFIGS}/{file.relative_to(folder)}": file for file in _configs(folder, primary, arguments)}
        if primary:
            inside = os.path.relpath(primary, folder)
            inside = primary.name if inside.startswith("..") else inside
            sources[f"{CONFIGS}/{inside}"] = primary
            words.append(shlex.quote(f"--config-name={inside}"))
    if sum(file.stat().st_size for file in sources.values()) > MAX_BYTES:
        largest = max(sources.values(), key=lambda file: file.stat().st_size)
        raise ConfigError(f"The configs and code to send exceed {MAX_BYTES >> 20} MiB. The largest is {largest}.")
    parcel = Parcel()
    for path, file in sources.items():
        is_config = path.startswith(CONFIGS)
        parcel.files[path] = parcel.with_sent_variables(file.read_bytes()) if is_config else file.read_bytes()
    if not any(path.startswith(CONFIGS) for path in parcel.files):
        words = []
    words += [shlex.quote(os.fsdecode(parcel.with_sent_variables(os.fsencode(word)))) for word in arguments]
    # Ray deletes the folder that a job starts in. And a head that was started as `.venv/bin/ray` has no venv on PATH.
    parcel.entrypoint = (
        f"sent=$PWD; cd {shlex.quote(os.getcwd())} 2>/dev/null && test -w . || cd ~ || exit;"
        f' PATH="$PATH":{shlex.quote(sysconfig.get_path("scripts"))}; exec raymoe train {" ".join(words)}'
    )
    return parcel


def _configs(folder: Path, primary: Path | None, arguments: Sequence[str]) -> list[Path]:
    """Our groups, and the groups and files that an argument or a defaults list names. The folder may hold much else."""
    names = {*find_presets(PRESETS), *(re.split("[=/@]", word.lstrip("+"))[0] for word in arguments)}
    names |= _in_defaults(primary) if primary else set()
    seen: set[str] = set()
    found: list[Path] = []
    while fresh := sorted(names - seen - {"", ".", ".."}):
        seen |= names
        for name in fresh:
            for file in (folder / f"{name.removesuffix('.yaml')}.yaml", *sorted((folder / name).rglob("*.yaml"))):
                if file.is_file():
                    found.append(file)
                    names |= _in_defaults(file)
    return found


def _in_defaults(file: Path) -> set[str]:
    """The first part of each path in the file's defaults list: `override /model/size: big` gives `model`."""
    try:
        entries = yaml.safe_load(file.read_bytes())["defaults"]
        paths = [path for entry in entries for path in ([entry] if isinstance(entry, str) else entry)]
        return {re.split("[/@]", re.sub(r"^((override|optional) +)*/?", "", path))[0] for path in paths}
    except (yaml.YAMLError, KeyError, TypeError):  # none; and a broken file matters only to a run that chooses it
        return set()


def _code(module: str) -> Iterator[Path]:
    """A module or package of the current folder, with the modules beside it, which it may import."""
    if module.isidentifier() and (Path(module).is_dir() or Path(f"{module}.py").is_file()):
        yield from sorted([*Path().glob("*.py"), *Path(module).rglob("*.py")])
