"""`launch submit`: packages what a training needs from this machine, and sends it to a cluster through Ray Jobs."""

import dataclasses
import hashlib
import os
import re
import shlex
import sysconfig
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from raymoe.cluster.environment import forwarded_environment, is_path
from raymoe.config import ClusterConfig, Config, ConfigError
from raymoe.config.targets import TARGET, Target
from raymoe.config.yaml import to_yaml
from raymoe_launch.cli import config_parser
from raymoe_launch.compose import PRESETS, compose, resolve
from raymoe_launch.jobs import COMMAND_LABEL, command_line, connect, ours
from raymoe_launch.reference import help_text
from raymoe_launch.search import Search
from raymoe_launch.tracking import user_settings
from raymoe_launch.yaml_files import find_presets, read_yaml

DIGEST_LABEL = "raymoe.digest"
DECIDING = ("model.init_from", "data.tokenizer")
WIND_DOWN_S = 120  # for W&B's last upload, after a save that may take cluster.timeout_s
DESCRIPTION = """Checks a training here, sends it to a running cluster through Ray Jobs, and detaches.

It takes what `launch train` takes. cluster.address, or else RAY_ADDRESS, is the dashboard's URL (http://HEAD:8265) or
the head's host:port. Paths are the cluster's: your configs are sent, and your data is not."""

# Of AWS's variables, only what means the same on another machine: AWS_PROFILE would name a file that is not there.
PORTABLE_AWS = re.compile(
    "AWS_(ACCESS_KEY_ID|SECRET_ACCESS_KEY|SESSION_TOKEN|(DEFAULT_)?REGION|ENDPOINT_URL(_S3)?|S3_ADDRESSING_STYLE)"
)
CONFIGS = "raymoe-configs"
MAX_BYTES = 20 * 2**20
# `${oc.env:HOME}` means this machine's, as it did in the local check. Under its own name it would replace the job's.
_READS_VARIABLE = re.compile(rb"(?<!\\)(\$\{\s*oc\.env\s*:\s*['\"]?)(\w+)")
_SENT = "RAYMOE_SENT_"


def main(arguments: Sequence[str]) -> None:
    parser = config_parser("submit", DESCRIPTION, help_text("train"))
    parser.add_argument("--cfg", action="store_true", help="print the resolved config, and exit")
    parser.add_argument("--multirun", "-m", action="store_true", help="sweep over keys that are given as KEY=A,B")
    options = parser.parse_intermixed_args(arguments)
    folder, name = options.config_dir, options.config_name
    if options.cfg:
        return print(to_yaml(compose([word for word in options.overrides if word != "job"], folder, name)), end="")
    check = _checked_sweep if options.multirun else _checked_run
    variants = check(options.overrides, folder, name)
    values = variants[0]
    sent = [*["-m"] * options.multirun, *_without_address(options.overrides), "cluster.address=auto"]
    submission, address = package(sent, folder, name, _modules(variants)), values["cluster.address"]
    grace_s = int(ClusterConfig(timeout_s=values["cluster.timeout_s"]).timeout_s) + WIND_DOWN_S
    jobs = connect(address)
    twins = [job for job in ours(jobs) if job.is_active and job.labels.get(DIGEST_LABEL) == submission.digest]
    if twins:
        job_id = twins[0].id
        print(f"This training is already {twins[0].state}, as {job_id}.")
    else:
        labels = {COMMAND_LABEL: shlex.join(["train", *_without_address(arguments)]), DIGEST_LABEL: submission.digest}
        with tempfile.TemporaryDirectory(prefix="raymoe-") as scratch:
            submission.write(Path(scratch))
            files = Path(scratch) if submission.files else None
            job_id = jobs.submit(submission.entrypoint, files, keys() | submission.variables, labels, grace_s)
        print(f"Submitted {job_id}.")
        if names := [path.removeprefix(f"{CONFIGS}/") for path in submission.files]:
            print(f"Files sent: {', '.join(names[:8])}{f' and {len(names) - 8} more' * (len(names) > 8)}.")
        if keys():
            print(f"Environment sent: {', '.join(keys())}.")
        print(f"Data is not sent. Relative paths start at {os.getcwd()} if the head has it, and else at its home.")
    print(
        "",
        command_line("status", job_id, address),
        command_line("logs", job_id, address, "--follow"),
        command_line("stop", job_id, address),
        sep="\n  ",
    )


def _checked_run(overrides: Sequence[str], folder: Path | None, name: str | None) -> list[dict[str, Any]]:
    values = resolve(overrides, folder, name)
    if _can_be_checked_here(values):
        compose(overrides, folder, name)
    return [values]


def _checked_sweep(overrides: Sequence[str], folder: Path | None, name: str | None) -> list[dict[str, Any]]:
    search = Search(overrides, folder, name)
    if not {*search.keys} & {*DECIDING} and _can_be_checked_here(search.values):
        search.check_some_trial()
    return list(search.variants())


def _can_be_checked_here(values: dict[str, Any]) -> bool:
    """A pretrained model or a tokenizer decides other keys, and its folder may be on the cluster alone."""
    for key in DECIDING:
        if (path := values[key] or "").startswith(("/", ".", "~")) and not Path(path).expanduser().exists():
            print(f"{key}={path} is not on this machine, so the cluster will check the values.")
            return False
    return True


def _without_address(words: Sequence[str]) -> list[str]:
    return [word for word in words if not word.lstrip("+").startswith("cluster.address=")]


def _modules(variants: Iterable[dict[str, Any]]) -> set[str]:
    """The top-level modules of the user's own code."""
    named = (Target.all_of(key, values[key]) for values in variants for key in Config.target_keys())
    entries = [target.entry for targets in named for target in targets if isinstance(target.entry, dict)]
    return {str(entry.get(TARGET)).partition(".")[0] for entry in entries}


@dataclasses.dataclass
class Submission:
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
    return {name: value for name, value in _variables().items() if not is_path(name)} | settings


def _variables() -> dict[str, str]:
    found = {"WANDB_API_KEY": os.environ.get("WANDB_API_KEY", "")} | forwarded_environment()
    return {
        name: value
        for name, value in found.items()
        if value and name.isidentifier() and (not name.startswith("AWS_") or PORTABLE_AWS.fullmatch(name))
    }


def package(arguments: Sequence[str], folder: Path | None, name: str | None, modules: Iterable[str] = ()) -> Submission:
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
    submission = Submission()
    for path, file in sources.items():
        is_config = path.startswith(CONFIGS)
        submission.files[path] = submission.with_sent_variables(file.read_bytes()) if is_config else file.read_bytes()
    if not any(path.startswith(CONFIGS) for path in submission.files):
        words = []
    words += [shlex.quote(os.fsdecode(submission.with_sent_variables(os.fsencode(word)))) for word in arguments]
    paths = {name: shlex.quote(value) for name, value in sorted(_variables().items()) if is_path(name)}
    exports = "".join(f" test -e {path} && export {name}={path};" for name, path in paths.items())
    # Ray deletes the folder that a job starts in. And a head that was started as `.venv/bin/ray` has no venv on PATH.
    submission.entrypoint = (
        f"sent=$PWD; cd {shlex.quote(os.getcwd())} 2>/dev/null && test -w . || cd ~ || exit;{exports}"
        f' PATH="$PATH":{shlex.quote(sysconfig.get_path("scripts"))}; exec raymoe train {" ".join(words)}'
    )
    return submission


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
        entries = read_yaml(file)[0]["defaults"]
        paths = [path for entry in entries for path in ([entry] if isinstance(entry, str) else entry)]
        return {re.split("[/@]", re.sub(r"^((override|optional) +)*/?", "", path))[0] for path in paths}
    except (ConfigError, KeyError, TypeError):  # none; and a broken file matters only to a run that chooses it
        return set()


def _code(module: str) -> Iterator[Path]:
    """A module or package of the current folder, with the modules beside it, which it may import."""
    if module.isidentifier() and (Path(module).is_dir() or Path(f"{module}.py").is_file()):
        yield from sorted([*Path().glob("*.py"), *Path(module).rglob("*.py")])
