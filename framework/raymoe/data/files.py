"""Which files a source's path names, in what order and in which format."""

import contextlib
import errno
import glob
import json
import os
import re
import stat
import sysconfig
from collections.abc import Iterator
from pathlib import Path

from raymoe.config import ConfigError
from raymoe.config.data import HUB, Source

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
        raise ConfigError(
            f"{key}={path} matches no file or folder. Give a file, a folder or a glob, or a Hugging Face dataset as"
            f" {HUB}OWNER/NAME@REVISION."
        )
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


TEXT, JSONL, PARQUET, ARROW, CSV, BIN = "text", "JSONL", "Parquet", "Arrow", "CSV", "tokens"
RECORDS = {JSONL, PARQUET, ARROW, CSV}
FORMATS = (
    dict.fromkeys((".jsonl", ".ndjson", ".json"), JSONL)
    | dict.fromkeys((".parquet", ".pq"), PARQUET)
    | dict.fromkeys((".csv", ".tsv"), CSV)
    | dict.fromkeys((".arrow", ".arrows", ".feather"), ARROW)
    | dict.fromkeys((".bin", ".npy"), BIN)
)
COMPRESSIONS = {".gz": "gzip", ".zst": "zstd", ".zstd": "zstd", ".xz": "xz", ".bz2": "bzip2"}
# Read as text, these would be misread, or be refused as "not UTF-8", which is not the cause.
UNREAD = {
    suffix: way_out
    for suffixes, way_out in {
        ".zip .tar .tgz .7z .rar .lz4 .br": "Unpack it: only .gz, .zst, .xz and .bz2 are read packed",
        ".orc .avro .lance .mds .tfrecord .sqlite .xlsx .xls .ods": "Save it as Parquet or JSONL",
        ".pdf .docx .doc .odt .rtf .epub .pptx .warc .wet": "Extract its text, and save that as UTF-8",
        ".npz .pt .safetensors .h5 .hdf5": "Write its tokens to a .npy file with numpy.save",
    }.items()
    for suffix in suffixes.split()
}
MARKUP = (".html", ".htm", ".xhtml", ".xml", ".ipynb")
README = re.compile(
    r"(readme|licen[cs]e|copying|notice|citation|changelog)([.-](?!jsonl|parquet|arrow|bin|npy|[ct]sv)\w+)*", re.I
)
# What Spark, `datasets`, Megatron, nanoGPT and people leave beside shards.
COMPANION = re.compile(
    rf"{README.pattern}|.*\.(md|idx|crc|md5|sha256|pkl|py)"
    r"|(dataset_\w+|state|meta(data)?|manifest|index|config|stats|tokenizer\w*|special_tokens_map)\.json"
    r"|(meta(data)?|manifest|index|stats)\.[ct]sv"
    r"|_.*(?<!\.jsonl)(?<!\.parquet)(?<!\.arrow)(?<!\.bin)(?<!\.npy)(?<!\.gz)(?<!\.zst)|(md5|sha256)sums",
    re.IGNORECASE,
)
SCRATCH_FOLDERS = {"_temporary", "_spark_metadata", "__pycache__", "__MACOSX"}


def compression_of(file: Path) -> str | None:
    return COMPRESSIONS.get(file.suffix.lower())


def format_of(file: Path) -> str:
    return FORMATS.get(suffix_of(file), TEXT)


def suffix_of(file: Path) -> str:
    return (file.with_suffix("") if compression_of(file) else file).suffix.lower()


def is_markup(file: Path) -> bool:
    return suffix_of(file) in MARKUP


def data_files(files: list[Path]) -> list[Path]:
    """Leaves out what only describes the shards."""
    named = set(Path(os.path.commonpath([file.absolute() for file in files])).parts)
    kept = [
        file for file in files if not COMPANION.fullmatch(file.name) and not SCRATCH_FOLDERS & (set(file.parts) - named)
    ]
    if all(format_of(file) == TEXT for file in kept):  # among text, a README is text too
        return [file for file in files if format_of(file) == TEXT] if kept else files
    saved = {folder: _saved_shards(folder) for folder in {file.parent for file in kept if format_of(file) == ARROW}}
    return [file for file in kept if file.name in (saved.get(file.parent) or [file.name])] or kept


def _saved_shards(folder: Path) -> list[str] | None:
    """Those of `datasets`' save_to_disk. Beside them lie the results of each `map`, and shards of earlier saves."""
    with contextlib.suppress(OSError, ValueError, LookupError, TypeError):
        return [each["filename"] for each in json.loads((folder / "state.json").read_bytes())["_data_files"]]
    return None


def refuse_tables(key: str, files: list[Path]) -> None:
    """A table's folder keeps overwritten and deleted rows, and only its log says which are live."""
    folders = {file.parent for file in files if format_of(file) == PARQUET}
    for folder in sorted({outer for each in folders for outer in (each.resolve(), *each.resolve().parents)}):
        signs = {
            "Delta": os.path.isdir(folder / "_delta_log"),
            "Hudi": os.path.isdir(folder / ".hoodie"),
            "Iceberg": os.path.isdir(folder / "metadata") and any((folder / "metadata").glob("*.metadata.json*")),
        }
        for kind in (kind for kind, found in signs.items() if found):
            raise ConfigError(
                f"{key}: {folder} is a table in {kind} format, whose files may hold rows that were overwritten or"
                " deleted. raymoe does not read its log. Export the table to Parquet."
            )


def check_formats(key: str, source: Source, files: list[Path]) -> None:
    """Refuses files that cannot all be what the user meant."""
    for file in files:
        if way_out := UNREAD.get(suffix_of(file)):
            raise ConfigError(f"{key}: {file} is a {suffix_of(file)} file, which raymoe does not read. {way_out}.")
    examples = {format_of(file): file for file in reversed(files)}
    if len(examples) > 1 and not examples.keys() <= RECORDS:
        found = " and ".join(f"{kind} ({file})" for kind, file in sorted(examples.items()))
        raise ConfigError(f"{key}={source.path} holds both {found}. Choose with a glob, or list each in data.sources.")
    if (source.prompt_field or source.messages_field) and (plain := examples.get(TEXT) or examples.get(BIN)):
        raise ConfigError(
            f"{key}: {plain} has no fields, so it has no {' and '.join(source.fields)}. Pairs and conversations"
            " need JSON, Parquet, Arrow or CSV files. In data.sources, set their fields only on such entries."
        )
    for file in files:
        if compression_of(file) and format_of(file) in (PARQUET, ARROW, BIN):
            raise ConfigError(f"{key}: {file} is compressed as a whole, as only text, JSONL and CSV may be. Unpack it.")


def some(files: list[Path]) -> str:
    return ", ".join(map(str, files[:3])) + (f" and {len(files) - 3} more" if len(files) > 3 else "")
