"""Files on a disk or in a bucket: one kind of path, the commit that makes them appear whole, and a folder's lock."""

import copy
import errno
import fcntl
import os
import secrets
import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO, cast

from raymoe.config import ConfigError
from raymoe.config.saving import check_location
from raymoe.storage import buckets
from raymoe.storage.parts import Parts, PartsReader, PartsWriter

BLOCK = 2**26
LARGEST_OBJECT = 96 * 2**30  # pyarrow uploads to S3 10 MiB at a time, and S3 takes 10,000 of those
PARTS = ".parts"  # the folder beside a file that holds the rest of it


class StoragePath:
    """A file or a folder, with only the operations that a disk and a bucket both have: no rename and no append.

    Every failure is an OSError, and a missing file a FileNotFoundError. Writing makes the folders above.
    """

    def __init__(self, location: "str | Path | StoragePath") -> None:
        text = str(location)
        check_location("A location", text)
        self.remote = "://" in text
        self.scheme = text.partition("://")[0].lower() if self.remote else ""
        if self.remote:
            self._path = "/".join(filter(None, text.partition("://")[2].split("/")))
        else:
            self._path = os.path.abspath(os.path.expanduser(text))

    def __str__(self) -> str:
        return f"{self.scheme}://{self._path}" if self.remote else self._path

    def __repr__(self) -> str:
        return f"StoragePath({str(self)!r})"

    def __fspath__(self) -> str:
        if self.remote:
            raise TypeError(f"{self} is not on a file system")
        return self._path

    def __eq__(self, other: object) -> bool:
        return isinstance(other, StoragePath) and str(other) == str(self)

    def __hash__(self) -> int:
        return hash(str(self))

    def __truediv__(self, name: str) -> "StoragePath":
        child = copy.copy(self)  # a name that is already in the store needs no check
        child._path = f"{self._path.rstrip('/')}/{name}"
        return child

    @property
    def name(self) -> str:
        return self._path.rpartition("/")[2]

    @property
    def parent(self) -> "StoragePath":
        return self if self.remote and "/" not in self._path else StoragePath(os.path.dirname(str(self)))

    def check_reachable(self, key: str, *, patient: bool = False) -> None:
        """Turns a bad endpoint, key or bucket into a ConfigError about `key`. A run under way is `patient`."""
        if not self.remote:
            return
        from pyarrow.fs import FileSelector, FileType

        client, bucket = buckets.client(self.scheme, patient), self._path.partition("/")[0]
        try:
            if client.get_file_info(FileSelector(self._path, allow_not_found=True)):
                return
        except OSError as error:
            advice = buckets.advice(self.scheme, error)
            raise ConfigError(f"{key}={self} cannot be reached: {reason(error)}. {advice}") from error
        with suppress(OSError):  # keys that are confined to a folder may not ask about its bucket
            if client.get_file_info(bucket).type == FileType.NotFound:
                other = ", or check AWS_ENDPOINT_URL" * (self.scheme == "s3")
                raise ConfigError(f"{key}={self}: there is no bucket {bucket}. Create it{other}.")

    def exists(self) -> bool:
        return self._info().type.name != "NotFound" if self.remote else Path(self).exists()

    def size(self) -> int | None:
        """In bytes, or None if there is no such file."""
        size = self._own_size()
        return self.parts().size if size == LARGEST_OBJECT else size

    def children(self) -> list["StoragePath"]:
        """Sorted by name. A folder that does not exist has none."""
        if self.remote:
            from pyarrow.fs import FileSelector

            # Of a folder in GCS, pyarrow's plain listing leaves out the folders that have no marker object.
            selector = FileSelector(self._path, allow_not_found=True, recursive=self.scheme == "gs")
            found = self._ask(lambda client: client.get_file_info(selector))
            names = [name for info in found if (name := info.path[len(self._path) + 1 :].partition("/")[0])]
        else:
            names = os.listdir(self) if Path(self).is_dir() else []
        return [self / name for name in sorted(set(names) - {name + PARTS for name in names})]

    def reading(self) -> BinaryIO:
        """A seekable stream. On S3 each read is a request, so read in large blocks."""
        stream: Any = self._open()
        if (stream.size() if self.remote else os.fstat(stream.fileno()).st_size) != LARGEST_OBJECT:
            return stream
        stream.close()
        return cast(BinaryIO, PartsReader(self.parts()))

    def part(self, start: int) -> "StoragePath":
        """What holds the file from that byte on. The first part is the file itself."""
        return self._rest() / f"{start:015d}" if start else self

    def part_starts(self) -> list[int]:
        return [0, *(int(each.name) for each in self._rest().children() if each.name.isdecimal())]

    def parts(self) -> Parts:
        """The file as it is now, with all of its parts. One that is missing is empty."""
        if (size := self._own_size()) is None:
            return Parts({}, 0)
        starts = self.part_starts()
        size = starts[-1] + (self.part(starts[-1])._own_size() or 0) if starts[-1] else size
        return Parts({start: self.part(start)._open for start in starts}, size)

    def remove_parts(self) -> None:
        """All but the first. In order, so that those that are left still reach to the end."""
        if starts := self.part_starts()[1:]:
            for start in starts:
                self.part(start).remove()
            self._rest().remove()

    @contextmanager
    def writing(self) -> Iterator[BinaryIO]:
        """The file appears, or replaces the old one, only when the block ends, and is then on the disk.

        S3 may keep the part that was written before the block raised, so check large files by size or checksum.
        """
        if self.remote:
            with ExitStack() as cleanup:
                yield cast(BinaryIO, PartsWriter(lambda start: self.part(start)._upload(), LARGEST_OBJECT, cleanup))
            return
        path = Path(self)
        path.parent.mkdir(parents=True, exist_ok=True)
        partial = path.with_name(f".{secrets.token_hex(6)}.partial")
        try:
            with open(partial, "wb") as stream:
                yield stream
            _rename_durably({partial: path})
        finally:
            partial.unlink(missing_ok=True)

    def read_bytes(self) -> bytes:
        with self.reading() as stream:
            return stream.read()

    def write_bytes(self, content: bytes) -> None:
        with self.writing() as stream:
            stream.write(content)

    def copy_to(self, target: "StoragePath") -> None:
        with self.reading() as source, target.writing() as stream:
            while block := source.read(BLOCK):
                stream.flush()  # S3 would queue blocks without limit
                stream.write(block)

    def move_to(self, target: "StoragePath") -> None:
        """Moves a folder of files within its file system or store. In S3 that takes a copy."""
        if self.remote:
            for file in self.children():
                file.copy_to(target / file.name)
            self.remove()
        else:
            Path(target).parent.mkdir(parents=True, exist_ok=True)
            os.rename(self, target)

    def remove(self) -> None:
        """Removes a file, or a folder with all that it holds, if it is there."""
        with suppress(FileNotFoundError):
            if not self.remote:
                (shutil.rmtree if Path(self).is_dir() and not Path(self).is_symlink() else os.unlink)(self)
            elif (info := self._info()).type.name != "NotFound":
                self._ask(lambda client: (client.delete_file if info.is_file else client.delete_dir)(self._path))
                if info.size == LARGEST_OBJECT:
                    self._rest().remove()

    def _rest(self) -> "StoragePath":
        rest = copy.copy(self)
        rest._path += PARTS
        return rest

    def _ask(self, request: Callable[[Any], Any]) -> Any:
        return buckets.ask(self.scheme, self._path, request)

    def _info(self) -> Any:
        return self._ask(lambda client: client.get_file_info(self._path))

    def _own_size(self) -> int | None:
        if self.remote:
            return self._info().size
        return os.path.getsize(self) if Path(self).is_file() else None

    def _open(self) -> BinaryIO:
        return self._ask(lambda client: client.open_input_file(self._path)) if self.remote else open(self, "rb")

    def _upload(self) -> BinaryIO:
        if buckets.has_keys_that_expire(self.scheme):
            self._info()  # an upload would hear of it only at its end, when it cannot be tried again
        return buckets.client(self.scheme).open_output_stream(self._path, compression=None)


def commit(
    staging: StoragePath | Path, folder: StoragePath | Path, *, marker: str, check: Callable[[], None] = lambda: None
) -> None:
    """Puts the files of `staging` into `folder`. `marker` goes last, so even after a crash it shows them whole.

    On a disk they are renamed, so both folders must be on one file system. To or from S3 they are copied.
    `check` may raise to call it off, just before the first file appears.
    """
    staging, folder = StoragePath(staging), StoragePath(folder)
    files = sorted(staging.children(), key=lambda file: file.name == marker)
    if staging.remote or folder.remote:
        check()
        for file in files:
            file.copy_to(folder / file.name)
    else:
        Path(folder).mkdir(parents=True, exist_ok=True)
        _rename_durably({Path(file): Path(folder / file.name) for file in files}, check)


@contextmanager
def lock_folder(folder: Path, key: str, *, refusal: str | None = None) -> Iterator[None]:
    """Makes the folder that `key` names, and holds its `flock`. One that it made and that stays empty is removed again.

    If the lock is taken, it raises ConfigError(refusal), or waits if there is no `refusal`.
    """
    try:
        made = [outer for outer in (folder, *folder.parents) if not outer.exists()]
        folder.mkdir(parents=True, exist_ok=True)
        descriptor = os.open(folder, os.O_RDONLY)
    except OSError as error:
        raise ConfigError(f"{key}={folder} cannot be made a folder: {reason(error)}.") from error
    with ExitStack() as cleanup:
        cleanup.callback(os.close, descriptor)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | (fcntl.LOCK_NB if refusal else 0))
        except BlockingIOError:
            raise ConfigError(refusal) from None
        except OSError:  # some cluster file systems have no locks
            pass
        try:
            yield
        finally:
            with suppress(OSError):
                for outer in made:
                    outer.rmdir()


def reason(error: BaseException) -> str:
    """An error's text without its number and file name, for a sentence that names the file."""
    return (getattr(error, "strerror", None) or str(error)).rstrip(". ")


def node_scratch() -> Path:
    """This user's folder on this machine, for the C kernels and local copies of what is in S3. TMPDIR moves it."""
    folder = Path(tempfile.gettempdir()) / f"raymoe-{os.getuid()}"
    folder.mkdir(mode=0o700, exist_ok=True)
    if folder.lstat().st_uid != os.getuid():
        raise ConfigError(f"{folder} belongs to another user. Set TMPDIR to a folder of your own.")
    return folder


def _rename_durably(targets: dict[Path, Path], check: Callable[[], None] = lambda: None) -> None:
    """Each file is on the disk before it has its name, and each name before the next one is given."""
    for file in targets:
        _fsync(file)
    check()
    for file, target in targets.items():
        os.replace(file, target)
        _fsync(target.parent)


def _fsync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if not (path.is_dir() and error.errno in (errno.EINVAL, errno.ENOTSUP)):  # some network file systems cannot
            raise
    finally:
        os.close(descriptor)
