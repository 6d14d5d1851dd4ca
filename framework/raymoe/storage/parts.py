"""One file that is stored as several objects: because it is too large for one, or because it has to grow."""

import bisect
import io
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from typing import Any, BinaryIO


class Parts:
    """By the offset at which each starts, what opens it. A part counts up to the start of the next."""

    def __init__(self, openers: Mapping[int, Callable[[], BinaryIO]], size: int) -> None:
        self._openers, self._starts, self.size = openers, sorted(openers), size

    def read(self, start: int, end: int) -> bytes:
        """Any thread may call this. Each part is opened anew, since the last may be replaced by a longer one."""
        blocks, end = [], min(end, self.size)
        while start < end:
            index = bisect.bisect_right(self._starts, start)
            with self._openers[self._starts[index - 1]]() as stream:
                stream.seek(start - self._starts[index - 1])
                blocks.append(stream.read(min([end, *self._starts[index : index + 1]]) - start))
            if not blocks[-1]:  # it was cut meanwhile
                break
            start += len(blocks[-1])
        return b"".join(blocks)


class PartsReader(io.RawIOBase):
    def __init__(self, parts: Parts) -> None:
        self._parts, self._position = parts, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._parts.size)[whence]
        return self._position

    def read(self, size: int = -1) -> bytes:
        content = self._parts.read(self._position, self._parts.size if size < 0 else self._position + size)
        self._position += len(content)
        return content


class PartsWriter(io.RawIOBase):
    """Goes on in `open_part(offset)` after every `limit` bytes. The last part is shorter, if need be empty."""

    def __init__(self, open_part: Callable[[int], BinaryIO], limit: int, cleanup: ExitStack) -> None:
        self._open_part, self._limit, self._cleanup, self._length = open_part, limit, cleanup, 0
        self._stream = cleanup.enter_context(open_part(0))

    def writable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._length

    def write(self, content: Any) -> int:
        rest = whole = memoryview(content).cast("B")
        while len(rest) >= (room := self._limit - self._length % self._limit):
            self._stream.write(rest[:room])
            self._cleanup.close()
            rest, self._length = rest[room:], self._length + room
            self._stream = self._cleanup.enter_context(self._open_part(self._length))
        self._stream.write(rest)
        self._length += len(rest)
        return len(whole)

    def flush(self) -> None:
        if not self._stream.closed:
            self._stream.flush()
