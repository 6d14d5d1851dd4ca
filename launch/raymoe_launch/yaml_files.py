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
from raymoe.config.overrides import keys_in

KEYS = dict(Config.declared_keys())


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
    try:
        text = file.read_text(encoding="utf-8-sig")
        content = OmegaConf.to_container(OmegaConf.create(text))
    except UnicodeDecodeError:
        raise ConfigError(f"{file} is not UTF-8 text. Save it as UTF-8.") from None
    except yaml.MarkedYAMLError as error:
        place = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise ConfigError(f"{file}{place} is not valid YAML: {error.problem}.") from None
    except AssertionError:  # OmegaConf's answer to a lone number
        content = None
    if not isinstance(content, dict):
        raise ConfigError(f"{file} must hold keys and values.")
    package = header[1] if (header := re.search(r"(?m)^#\s*@package +(\S+)", text)) else None
    section = (package or group).replace("/", ".").removeprefix("_global_")
    return _without_empty_sections(content, f"{section}.".lstrip(".")), package


class YamlFolder(ConfigSource):
    """A config source plugin, whose path is percent-encoded. Hydra's own source for files misses a `# @package` line
    that follows a BOM, `---` or a comment, and its errors name no file."""

    @staticmethod
    def scheme() -> str:
        return "raymoe"

    def load_config(self, config_path: str) -> ConfigResult:
        content, package = read_yaml(self._file(config_path), config_path.rpartition("/")[0])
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


def _without_empty_sections(content: dict[Any, Any], prefix: str) -> dict[Any, Any]:
    """A section whose keys are all commented out reads as null."""
    return {
        name: _without_empty_sections(value, f"{prefix}{name}.") if isinstance(value, dict) else value
        for name, value in content.items()
        if value is not None or not keys_in(f"{prefix}{name}", KEYS)
    }
