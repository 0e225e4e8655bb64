"""Large files of weights, read in blocks and around the page cache.

The page cache would hold a second copy of what was read, and push out what is needed. Every block that is read again
must have the checksum of its first read, so a run never learns from a file that has changed under it.
"""

import errno
import os
import threading
import time
import weakref
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy
import torch
import xxhash
from torch.utils.dlpack import from_dlpack

from kt_kernel import _core

BLOCK = 256 << 10  # Stored runs have checksums of blocks of this size.
READ_BYTES = 8 << 20  # One read of this size keeps a disk busy, and the blocks at its ends add only 3%.
_PAGE = 4096
_READERS = 4


class Stamp(NamedTuple):
    """`content` changes when a file is written or replaced, unless the writer puts its mtime back, as `cp -p` may.

    `ctime` changes even then, but also with a mere `chmod`.
    """

    content: tuple[int, int, int]
    ctime: int


def stamp_of(file: BinaryIO | Path | int) -> Stamp:
    status = os.stat(file if isinstance(file, Path | int) else file.fileno())
    return Stamp((status.st_ino, status.st_size, status.st_mtime_ns), status.st_ctime_ns)


def changed(file: Path) -> ValueError:
    return ValueError(f"{file} has changed since the model was loaded from it: load the model again")


class Extent(NamedTuple):
    """Some bytes of a file, as it was when it had this stamp."""

    file: Path
    stamp: Stamp
    offset: int
    nbytes: int


class _Descriptor:
    """An open file, until nothing refers to it."""

    def __init__(self, path: str) -> None:
        try:
            self.number, self.is_direct = os.open(path, os.O_RDONLY | os.O_DIRECT), True
        except OSError as error:
            if error.errno != errno.EINVAL:  # This is how a file system says that it has no direct reads.
                raise
            self.number, self.is_direct = os.open(path, os.O_RDONLY), False
        weakref.finalize(self, os.close, self.number)

    def read(self, offset: int, into: numpy.ndarray, wanted: int) -> bool:
        """False if the file ends before `wanted` bytes. A direct read asks for whole pages, even at the end."""
        done = 0
        while done < wanted and (count := os.preadv(self.number, [into[done:].data], offset + done)):
            done += count
            if count % _PAGE:
                break
        if not self.is_direct:
            os.posix_fadvise(self.number, offset, done, os.POSIX_FADV_DONTNEED)
        return done >= wanted


def _buffer(blocks: int) -> numpy.ndarray:
    """Recycled memory that begins on a page."""
    return from_dlpack(_core.empty((blocks * BLOCK // 4,), (), "float32")).view(torch.uint8).numpy()


class BlockFile:
    """One version of a file. Any thread may read it."""

    def __init__(self, path: Path, stamp: Stamp) -> None:
        self.path, self.stamp, self._place = path, stamp, os.path.abspath(path)
        self.size = stamp.content[1]
        self._checksums = numpy.zeros(-(-self.size // BLOCK), "<u8")  # Zero stands for a block that is unread.
        self._held: weakref.ref[_Descriptor] | None = None

    def _open(self) -> _Descriptor:
        return (self._held and self._held()) or _Descriptor(self._place)

    def hold(self) -> object:
        """While the result lives, the file can be read even if it is deleted or replaced."""
        self._held = weakref.ref(descriptor := self._open())
        return descriptor

    def is_intact(self) -> bool:
        return os.path.exists(self._place) and stamp_of(Path(self._place)).content == self.stamp.content

    def read(self, blocks: range, into: numpy.ndarray) -> None:
        wanted = min(blocks.stop * BLOCK, self.size) - blocks.start * BLOCK
        try:
            descriptor = self._open()
            is_whole = descriptor.read(blocks.start * BLOCK, into, wanted)
        except OSError as error:
            raise OSError(error.errno, f"the model's weights cannot be read ({error.strerror})", self._place) from None
        if not is_whole or stamp_of(descriptor.number).content != self.stamp.content:
            raise changed(self.path)
        data = into[:wanted].data
        found = [xxhash.xxh3_64_intdigest(data[start : start + BLOCK]) or 1 for start in range(0, wanted, BLOCK)]
        known = self._checksums[blocks.start : blocks.stop]
        if any(before not in (0, now) for before, now in zip(known.tolist(), found, strict=True)):
            raise changed(self.path)
        known[:] = found

    @property
    def unread_bytes(self) -> int:
        return BLOCK * int((self._checksums == 0).sum())

    def checksum(self) -> str:
        """Of the blocks' checksums, in order. Only the blocks that nothing has read yet are read for it."""
        step = READ_BYTES // BLOCK
        unread = _joined(range(number, number + 1) for number in numpy.flatnonzero(self._checksums == 0).tolist())
        reads = [run[first : first + step] for run in unread for first in range(0, len(run), step)]
        with ThreadPoolExecutor(_READERS) as readers:
            list(readers.map(lambda blocks: self.read(blocks, _buffer(len(blocks))), reads))
        return xxhash.xxh3_128_hexdigest(self._checksums.tobytes())


_files: weakref.WeakValueDictionary[tuple[str, Stamp], BlockFile] = weakref.WeakValueDictionary()


def block_file(path: Path, stamp: Stamp | None = None) -> BlockFile:
    """The same object for all who read this version of the file, by default the present one."""
    stamp = stamp or stamp_of(path)
    return _files.setdefault((os.path.realpath(path), stamp), BlockFile(path, stamp))


def _joined(runs: Iterable[range]) -> list[range]:
    """In order, with those that touch as one."""
    joined: list[range] = []
    for run in sorted(runs, key=lambda run: run.start):
        if joined and run.start <= joined[-1].stop:
            joined[-1] = range(joined[-1].start, max(run.stop, joined[-1].stop))
        else:
            joined.append(run)
    return joined


class Span(NamedTuple):
    file: BlockFile
    blocks: range


def spans_of(extents: Iterable[Extent], files: dict[Stamp, BlockFile]) -> list[Span]:
    """The fewest runs of blocks that cover `extents`."""
    runs: dict[Stamp, list[range]] = {}
    for _, stamp, offset, nbytes in extents:
        if nbytes:
            runs.setdefault(stamp, []).append(range(offset // BLOCK, -(-(offset + nbytes) // BLOCK)))
    return [Span(files[stamp], blocks) for stamp, own in runs.items() for blocks in _joined(own)]


class _AtHand(threading.local):
    spans: Iterable[tuple[Stamp, int, numpy.ndarray]] = ()


_at_hand = _AtHand()


@contextmanager
def at_hand(spans: Iterable[Span]) -> Iterator[None]:
    """Reads `spans`, in which `bytes_at_hand` then finds extents for this thread."""
    found = []
    for file, blocks in spans:
        file.read(blocks, data := _buffer(len(blocks)))
        found.append((file.stamp, blocks.start * BLOCK, data))
    _at_hand.spans = found
    try:
        yield
    finally:
        _at_hand.spans = ()


def bytes_at_hand(extent: Extent) -> numpy.ndarray | None:
    """A view, which others may share: it must not be written."""
    for stamp, start, data in _at_hand.spans:
        if 0 <= (first := extent.offset - start) <= len(data) - extent.nbytes and stamp == extent.stamp:
            return data[first : first + extent.nbytes]
    return None


def disk_speed(path: Path, seconds: float = 0.3) -> float:
    """Bytes a second, with several reads at once as in a run. The checksums that it takes are not wasted."""
    file, step, start = block_file(path), READ_BYTES // BLOCK, time.perf_counter()
    every = range(-(-file.size // BLOCK))

    def read_some(reader: int) -> int:
        done = 0
        for first in every[reader * step :: _READERS * step]:
            file.read(blocks := every[first : first + step], _buffer(len(blocks)))
            done += len(blocks) * BLOCK
            if time.perf_counter() - start > seconds:
                break
        return done

    with ThreadPoolExecutor(_READERS) as readers:
        return sum(readers.map(read_some, range(_READERS))) / (time.perf_counter() - start)
