"""Finds and reads YAML files as people save them, and words Hydra's errors for a user."""

import contextlib
import importlib.util
import os
import re
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from urllib.parse import unquote_to_bytes

import yaml
from hydra.core.object_type import ObjectType
from hydra.errors import HydraException, MissingConfigException
from hydra.plugins.config_source import ConfigResult, ConfigSource
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from raymoe.config import Config, ConfigError
from raymoe.config.overrides import FLAGS, as_number, is_text, keys_in

KEYS = dict(Config.declared_keys())
MOST_BYTES, MOST_VALUES = 2**20, 10_000
NOT_HYDRAS = (
    "{} has no effect here: of Hydra's own keys, only hydra/sweeper and hydra.sweeper.* do."
    " Files go to run.dir, and trials run on the cluster that cluster.* describes."
)


def find_presets(*folders: Path) -> dict[str, dict[str, Path]]:
    """Each group's files, by the preset's name. Hydra reads only .yaml, and the others are found to say so."""
    presets: dict[str, dict[str, Path]] = {}
    files = (file for folder in folders for file in sorted(folder.glob("*/*.[yY]*")))
    for file in sorted(files, key=lambda file: file.suffix == ".yaml"):
        if file.suffix.lower() in (".yaml", ".yml"):
            presets.setdefault(file.parent.name, {})[file.stem] = file
    return presets


def read_yaml(file: Path, group: str = "") -> tuple[dict[Any, Any], str | None]:
    """The file's keys, and the package that its `# @package` line names."""
    if (size := file.stat().st_size) > MOST_BYTES:
        raise ConfigError(f"{file} has {size:,} bytes, and a config at most {MOST_BYTES:,}. Data goes in data.path.")
    try:
        text = file.read_text(encoding="utf-8-sig")
        package = header[1] if (header := re.search(r"(?m)^#\s*@package +(\S+)", text)) else None
        section = (package or group).replace("/", ".").removeprefix("_global_").lstrip(".")
        root = yaml.compose(text, yaml.SafeLoader)
        content = root and _Values(file).of(root, section)
    except UnicodeDecodeError:
        raise ConfigError(f"{file} is not UTF-8 text. Save it as UTF-8.") from None
    except yaml.MarkedYAMLError as error:
        place = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise ConfigError(f"{file}{place} is not valid YAML: {error.problem}.") from None
    except yaml.reader.ReaderError as error:
        raise ConfigError(f"{file} is not valid YAML: it has the character U+{error.character:04X}.") from None
    except RecursionError:
        raise ConfigError(f"{file} nests too deeply, or refers to itself.") from None
    if not isinstance(content, dict | None):
        raise ConfigError(f"{file} must hold keys and values.")
    return content or {}, package


class _Values:
    """Reads a value as the command line does. To YAML 1.1, `seed: 0100` is 64, and `run.dir: 1.10` is 1.1."""

    def __init__(self, file: Path) -> None:
        self._file, self._count = file, 0

    def of(self, node: yaml.Node, name: str, seen: set[str] | None = None) -> Any:
        self._count += 1
        if self._count > MOST_VALUES:  # a few lines of aliases can stand for billions
            raise ConfigError(f"{self._file} has more than {MOST_VALUES:,} values. Data goes in data.path.")
        if isinstance(node, yaml.SequenceNode):
            return [self.of(each, f"{name}.{index}") for index, each in enumerate(node.value)]
        if isinstance(node, yaml.MappingNode):
            return self._mapping(node, name, set() if seen is None else seen)
        kind = node.tag.removeprefix("tag:yaml.org,2002:")
        if kind not in ("null", "bool", "int", "float", "str", "timestamp", "value", "merge"):
            raise self._refusal(node, f"{name} has the tag {node.tag}, which raymoe does not read")
        if kind == "null":
            return None
        if getattr(node, "style", None) or is_text(name, KEYS) or name.startswith("hydra.sweeper.params."):
            return node.value
        if kind == "bool":
            return FLAGS.get(node.value.lower(), node.value)
        return as_number(re.sub(r"(?i)^([+-]?)\.(inf|nan)$", r"\1\2", node.value))

    def _mapping(self, node: yaml.MappingNode, section: str, seen: set[str]) -> dict[str, Any]:
        merged: dict[str, Any] = {}
        own = {}
        for key, value in node.value:
            if not isinstance(key, yaml.ScalarNode):
                raise self._refusal(key, "a key is a list or a mapping. Put a value with {braces} in quotes")
            if key.tag.endswith(":merge"):
                for base in value.value if isinstance(value, yaml.SequenceNode) else [value]:
                    if not isinstance(content := self.of(base, section), dict):
                        raise self._refusal(key, "<< takes a mapping")
                    merged = content | merged
                continue
            name = f"{section}.{key.value}" if section else key.value
            if key.value in own or (name in seen and name in KEYS):
                raise self._refusal(key, f"{name} is set a second time. Leave one out")
            seen.add(name)
            own[key.value] = self.of(value, name, seen)
            if own[key.value] is None and keys_in(name, KEYS):  # a section whose keys are all commented out
                del own[key.value]
        return merged | own

    def _refusal(self, node: yaml.Node, fault: str) -> ConfigError:
        return ConfigError(f"{self._file}, line {node.start_mark.line + 1}: {fault}.")


def check_hydras_keys(content: dict[str, Any]) -> None:
    inside = content.get("hydra")
    for name in (*content, *(f"hydra.{each}" for each in (inside if isinstance(inside, dict) else ()))):
        if name.startswith("hydra.") and name.split(".")[1] not in ("sweeper", "mode"):
            raise ConfigError(NOT_HYDRAS.format(name))


class YamlFolder(ConfigSource):
    """A config source plugin, whose path is percent-encoded. Hydra's own source for files misses a `# @package` line
    that follows a BOM, `---` or a comment, and its errors name no file."""

    @staticmethod
    def scheme() -> str:
        return "raymoe"

    def load_config(self, config_path: str) -> ConfigResult:
        content, package = read_yaml(self._file(config_path), config_path.rpartition("/")[0])
        check_hydras_keys(content)
        return ConfigResult(self.provider, self.full_path(), OmegaConf.create(content), {"package": package})

    def available(self) -> bool:
        return self.is_group("")

    def is_group(self, config_path: str) -> bool:
        return self._inside(config_path).is_dir()

    def is_config(self, config_path: str) -> bool:
        return self._file(config_path).is_file()

    def list(self, config_path: str, results_filter: ObjectType | None) -> list[str]:
        patterns: dict[ObjectType | None, str] = {ObjectType.GROUP: "*/", ObjectType.CONFIG: "*.yaml"}
        return sorted(path.stem for path in self._inside(config_path).glob(patterns.get(results_filter, "*")))

    def _inside(self, path: str) -> Path:
        return Path(os.fsdecode(unquote_to_bytes(self.path)), path)

    def _file(self, config_path: str) -> Path:
        return self._inside(f"{config_path.removesuffix('.yaml')}.yaml")


@contextlib.contextmanager
def users_mistakes() -> Iterator[None]:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # Hydra's advice on versions that came before this project
            yield
    except RecursionError:
        raise ConfigError("The config nests too deeply, or refers to itself.") from None
    except (HydraException, OmegaConfBaseException, yaml.YAMLError, ValueError, TypeError, OSError) as error:
        raise _reworded(error) from error


def _reworded(error: BaseException) -> ConfigError:
    if isinstance(error, MissingConfigException) and "optuna" in str(error.missing_cfg_file) and not _has_optuna():
        return ConfigError("Hydra's Optuna sweeper is not installed. Run: pip install 'hydra-optuna-sweeper>=1.3,<1.4'")
    while not isinstance(error, OmegaConfBaseException | ConfigError) and (
        inner := error.__cause__ or error.__context__
    ):
        error = inner
    if key := getattr(error, "full_key", None):
        return ConfigError(f"{key}: {str(error).splitlines()[0]}")
    return ConfigError(str(error).strip().split("\n\n")[0])


def _has_optuna() -> bool:
    with contextlib.suppress(ModuleNotFoundError):
        return bool(importlib.util.find_spec("hydra_plugins.hydra_optuna_sweeper"))
    return False
