"""The files of a Hugging Face dataset, which `datasets` downloads and turns into Arrow."""

import os
import re
import sys
from pathlib import Path

from raymoe.config import ConfigError
from raymoe.config.data import HUB
from raymoe.data.splits import Splits

FORM = f"{HUB}OWNER/NAME[:SUBSET]@REVISION[#SPLIT]"
_PATH = re.compile(rf"{HUB}(?P<name>[^:@#]+)(:(?P<subset>[^@#]+))?(@(?P<revision>[^#]+))?(#(?P<split>.+))?")
HELD_OUT = ("validation", "valid", "val", "dev", "test", "eval")


def hub_splits(key: str, path: str) -> Splits:
    """A split that the path names takes the place of `train`. Its twin is held out, as `test_sft` for `train_sft`."""
    if not (named := _PATH.fullmatch(path)):
        raise ConfigError(f"{key}={path} is not of the form {FORM}.")
    files = _download(key, path, named)
    chosen = named["split"] or (next(iter(files)) if len(files) == 1 else "train")
    if chosen not in files:
        raise ConfigError(f"{key}={path} has no split {chosen}. Add #SPLIT with one of {', '.join(files)}.")
    twins = [chosen.replace("train", word) for word in HELD_OUT if "train" in chosen]
    return Splits(files[chosen], next((files[twin] for twin in twins if twin in files), []), [], [])


def _download(key: str, path: str, named: re.Match[str]) -> dict[str, list[Path]]:
    name = os.path.expanduser(named["name"])
    if (is_folder := name.startswith(("/", "."))) and (named["revision"] or not os.path.isdir(name)):
        raise ConfigError(f"{key}={path} must name a folder that exists, and no revision, or be {FORM}.")
    if not is_folder and not named["revision"]:
        raise ConfigError(
            f"{key}={path} has no revision, and a run cannot resume on a dataset that has changed. Write it as {FORM},"
            " with a commit or a tag. For a folder, start the name with ./"
        )
    if not is_folder and os.path.exists(name):  # `datasets` would read it, and ignore the revision
        raise ConfigError(f"{key}={path} is a folder here too. Start from another folder, or write {HUB}./{name}.")
    try:
        import datasets
    except ImportError:
        raise ConfigError(f"{key}={path} needs the `datasets` library: pip install datasets.") from None
    datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False  # or it reports each load, even of a local folder
    if not (sys.stderr and sys.stderr.isatty()):
        datasets.disable_progress_bars()
    try:
        splits = datasets.load_dataset(name, named["subset"], revision=named["revision"], keep_in_memory=False)
    except Exception as error:  # it lets the errors of its HTTP client and of its readers through
        cause = " ".join(str(error.__cause__ or error).split())[:500]
        raise ConfigError(f"{key}={path}: `datasets` could not load it: {cause}") from error
    return {str(split): [Path(each["filename"]) for each in rows.cache_files] for split, rows in splits.items()}
