"""Writes one source's tokens into the cache, so that its folder is either whole or has no manifest."""

import contextlib
import hashlib
import os
import shutil
import tempfile
import time
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np

from raymoe.config import ConfigError
from raymoe.data.chunks import Chunk
from raymoe.data.content import Stamps, digest_of
from raymoe.data.corpus import ENDS, MANIFEST, POSITION, READER, RESPONSES, TOKENS, Manifest, Part, file_digest
from raymoe.data.progress import Progress
from raymoe.storage import commit

STAGING = ".raymoe-building-"
ABANDONED_AFTER_S = 3600


@contextlib.contextmanager
def building(folder: Path) -> Iterator[Path]:
    """Gives a staging folder. Its files move to `folder` if the block ends well, and else nothing is left."""
    try:
        existing = next(outer for outer in folder.parents if outer.exists())  # the same file system, and no new folder
        for outer in {existing, *folder.parents[:3]}:  # an earlier build may have found fewer folders
            _remove_abandoned(outer)
        with tempfile.TemporaryDirectory(prefix=STAGING, dir=existing) as temporary:
            staging = Path(temporary)
            yield staging
            commit(staging, folder, marker=MANIFEST)  # rival builders commit the same bytes, so they need no lock
    except OSError as error:
        raise ConfigError(
            f"data.cache: cannot write the tokens to {folder.parent}: {error.strerror}."
            " Set data.cache to another folder."
        ) from error


def write_chunks(
    chunks: Iterable[Chunk], folder: Path, dtype: np.dtype, names: Iterable[str], progress: Progress
) -> Manifest:
    """Writes those of TOKENS, ENDS and RESPONSES that are in `names`, and the manifest."""
    digests = {name: hashlib.sha256() for name in (TOKENS, ENDS, RESPONSES)}
    tokens = documents = largest = 0
    with contextlib.ExitStack() as stack:
        streams = {name: stack.enter_context(open(folder / name, "wb")) for name in names}
        for chunk in chunks:
            arrays = {
                TOKENS: chunk.tokens.astype(dtype.newbyteorder("<"), copy=False),
                ENDS: (chunk.ends + tokens).astype(POSITION, copy=False),
                RESPONSES: (chunk.responses + tokens).astype(POSITION, copy=False),
            }
            for name, values in arrays.items():
                digests[name].update(values.data)
                if name in streams:
                    streams[name].write(values.data)
            tokens, documents = tokens + len(chunk.tokens), documents + len(chunk.ends)
            largest = max(largest, int(chunk.tokens.max(initial=0)))
            progress.advance(chunk.size)
            os.utime(folder)
    text, ends, responses = (digest.hexdigest() for digest in digests.values())
    pairs = responses if RESPONSES in streams else None
    manifest = Manifest(dtype.name, tokens, documents, largest, text, ends, pairs, READER)
    manifest.write(folder)
    return manifest


def check_unaltered(part: Part, root: Path, *, shards: bool = False) -> None:
    """Reads the part's files, and on request its `.bin` shards, unless they are large and untouched since a check."""
    Manifest.read(root / part.folder)
    part.check(root)
    sources = [Path(file) for file, _ in part.shards if shards]
    stamps = _stamps(part, root, sources)
    if stamps.recall() != digest_of(part.files()):
        part.check(root, contents=True)
        if sources and file_digest(*sources) != part.manifest.tokens_digest:
            raise ConfigError(f"{part.key}: its .bin files have changed.")
        stamps.note(digest_of(part.files()))


def remember_unaltered(part: Part, root: Path) -> None:
    """For files that have just been written."""
    _stamps(part, root, []).note(digest_of(part.files()))


def _stamps(part: Part, root: Path, more: list[Path]) -> Stamps:
    return Stamps("data.cache", [*(root / part.folder / name for name in part.files()), *more], root)


def _remove_abandoned(folder: Path) -> None:
    """Frees the space of builders that were killed. A live one, perhaps on another machine, touches its folder."""
    for staging in folder.glob(STAGING + "*"):
        with contextlib.suppress(OSError):  # it has just finished, or is another user's
            if time.time() - staging.stat().st_mtime > ABANDONED_AFTER_S:
                shutil.rmtree(staging)
