"""Reads a log of any size in one pass, and in memory that does not grow with it."""

from collections import Counter, deque
from collections.abc import Iterator
from pathlib import Path

from servetune.common.text import printable
from servetune.evidence.files import blocks

END_BLOCKS = 8
LINE_END = 16_000
"""So many characters are kept of each end of a very long line."""
_ZEROS = bytes.maketrans(b"123456789", b"000000000")


class LogLines:
    """A log's lines as a terminal would show them, with each redrawn line as a line of its own."""

    def __init__(self, path: Path, size: int | None = None) -> None:
        """With a size, only so many of its first bytes are read."""
        self._path, self._size = path, size
        self._first: list[str] = []
        self._last: deque[str] = deque(maxlen=END_BLOCKS)

    def distinct(self) -> Iterator[tuple[str, int]]:
        """The lines in order, each with a count. Within a block, those that differ only in digits come as the first.

        A large log is a few messages repeated, so this spares nearly all of the searching.
        """
        for block in self.whole_lines():
            (self._first if len(self._first) < END_BLOCKS else self._last).append(block)
            data = block.encode()
            lines, shapes = data.split(b"\n"), data.translate(_ZEROS).split(b"\n")
            first = dict(zip(reversed(shapes), reversed(lines), strict=True))
            for shape, count in Counter(shapes).items():
                yield printable(_shortened(first[shape].decode())), count

    def ends(self) -> str:
        """The text of the first and last blocks that `distinct` read. An engine logs its settings as it starts."""
        return printable("\n".join([*self._first, *self._last]))

    def whole_lines(self) -> Iterator[str]:
        """The text in blocks that end where a line does."""
        rest = ""
        for block in self._blocks():
            text = _shortened(rest) + block
            whole, _, rest = (text.replace("\r\n", "\n").replace("\r", "\n") if "\r" in text else text).rpartition("\n")
            if whole:
                yield whole
        yield rest

    def _blocks(self) -> Iterator[str]:
        left = self._size
        for block in blocks(self._path):
            if left is not None and (left := left - len(data := block.encode())) <= 0:
                yield data[: len(data) + left].decode(errors="ignore")
                return
            yield block


def _shortened(line: str) -> str:
    return line if len(line) <= 2 * LINE_END else f"{line[:LINE_END]} {line[-LINE_END:]}"
