"""Which files a source's path names, and in what order."""

import errno
import glob
import os
import stat
import sysconfig
from collections.abc import Iterator
from pathlib import Path

from raymoe.config import ConfigError

MARKERS = {"run": "run.json", "sweep": "sweep.json"}


def find_files(path: str | None, cache: Path, key: str = "data.path") -> list[Path]:
    """The source's files, sorted, each once. Raises `ConfigError`, naming `key`, when there is none."""
    if path is None:
        if files := sorted(Path(sysconfig.get_path("stdlib")).glob("*.py")):
            return files
        raise ConfigError("data.path=null, but this Python has no library source to read. Set data.path.")
    return list(walk_files(path, cache, key))


def walk_files(path: str, cache: Path, key: str = "data.path") -> Iterator[Path]:
    pattern = os.path.expanduser(path)
    matches = [pattern] if os.path.lexists(pattern) else _matches(Path(pattern))
    if not matches:
        raise ConfigError(f"{key}={path} matches no file or folder. Give a file, a folder or a glob.")
    walk, files = _Walk(cache, Path(os.path.realpath(pattern))), 0
    try:
        for file in (file for match in sorted(map(Path, matches)) for file in walk.files(match)):
            files += 1
            yield file
    except OSError as error:
        raise unreadable(key, error.filename, error.strerror) from error
    if not files and walk.left_out:
        raise ConfigError(
            f"{key}={path} has no files outside {walk.left_out}, which is never read as text."
            " Keep the corpus outside data.cache and run.dir."
        )
    if not files:
        raise ConfigError(f"{key}={path} holds no files (hidden ones are skipped). Point it at your text.")


def _matches(pattern: Path) -> list[str]:
    """Folders that exist are taken as written: the working folder's own name may hold brackets."""
    base = next((folder for folder in pattern.parents if os.path.isdir(folder)), Path())
    return [str(base / match) for match in glob.glob(str(pattern.relative_to(base)), root_dir=base, recursive=True)]


def unreadable(key: str, file: Path, cause: str | None) -> ConfigError:
    return ConfigError(f"{key}: cannot read {file}: {cause}. Make it a readable file, or leave it out with a glob.")


class _Walk:
    """Lists files, but not raymoe's own output: a run inside its corpus folder would change the corpus it resumes."""

    def __init__(self, cache: Path, named: Path) -> None:
        self._above = set(named.parents)  # a corpus that the user put into a run folder, and names, is still theirs
        self.left_out: str | None = None
        self._cache = Path(os.path.realpath(cache))
        self._seen: set[Path] = set()  # a link may lead in a circle, and `**` matches both a folder and its files
        self._plain_folders: set[Path] = set()

    def files(self, entry: Path) -> Iterator[Path]:
        real = Path(os.path.realpath(entry))
        if real in self._seen or self._is_output(real if os.path.isdir(real) else real.parent):
            return
        self._seen.add(real)
        mode = entry.stat().st_mode
        if stat.S_ISDIR(mode):
            for child in sorted(entry.iterdir()):
                if not child.name.startswith("."):
                    yield from self.files(child)
        elif stat.S_ISREG(mode):
            yield entry
        else:
            raise OSError(errno.EINVAL, "it is a pipe or a device", entry)

    def _is_output(self, folder: Path) -> bool:
        if folder in self._plain_folders:
            return False
        for outer in (folder, *folder.parents):
            if outer == self._cache:
                self.left_out = f"the token cache {outer}"
                return True
            for kind, marker in MARKERS.items():
                if outer not in self._above and os.path.isfile(outer / marker):
                    self.left_out = f"the {kind} folder {outer} (it holds {marker})"
                    return True
        self._plain_folders.add(folder)
        return False
