"""The folder of a prompt cache: its index, its size limit and its lock.

Parts are written before the record that lists them, and records are deleted before their parts. So a killed process
leaves only files that no record lists, and the next writer deletes those. Readers take no lock: a missing file is a
cache miss.
"""

import contextlib
import errno
import logging
import os
import shutil
import stat
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from pathlib import Path

from ktiree.errors import ArgumentError, CheckpointError
from ktiree.kvcache import prompt_files
from ktiree.kvcache.prompt_files import FORMAT, OWN_NAME, RECORD, Record
from ktiree.utils import arguments
from ktiree.utils.files import expanded, locked

DEFAULT_GB = 50
_MAX_GB = 10**9
_log = logging.getLogger("ktiree")


class PromptFolder:
    """The files of a prompt cache. One thread at a time may call its methods, and any thread may read `records`."""

    def __init__(self, folder: object, gigabytes: object = None) -> None:
        if not isinstance(folder, str | os.PathLike) or not os.fspath(folder) or "\0" in str(folder):
            raise ArgumentError(f"prompt_cache must name a folder, not {folder!r}")
        limit = DEFAULT_GB if gigabytes is None else arguments.real("prompt_cache_gb", gigabytes, 0, _MAX_GB)
        if not limit:
            raise ArgumentError("prompt_cache_gb must be more than 0; to save nothing, leave out prompt_cache")
        self._limit = int(limit * 1e9)
        # Each format version has a subfolder, so that no version deletes the files of another.
        self.path = expanded(folder).absolute() / f"prompts-v{FORMAT.version}"
        self.records: dict[str, Record] = {}  # Of every model, by file name. The dict is replaced, never mutated.
        self._files: set[str] = set()
        try:
            self._create()
        except OSError as error:
            reason = "it is not a folder" if error.errno in (errno.EEXIST, errno.ENOTDIR) else error.strerror
            raise ArgumentError(f"cannot keep a prompt cache in {folder}: {reason}; name another folder") from None

    def refresh(self) -> None:
        """Lists the files, and reads the records that are new."""
        with os.scandir(self.path) as listing:
            own = (each for each in listing if OWN_NAME.fullmatch(each.name))
            files = {each.name for each in own if each.is_file(follow_symlinks=False)}
        found = {name: self.records.get(name) or self._read(name) for name in files if name.endswith(RECORD)}
        self._files, self.records = files, {name: record for name, record in found.items() if record}

    @contextlib.contextmanager
    def writing(self) -> Iterator[None]:
        """Locks out other writers. Afterwards, even after an error, deletes incomplete records and orphaned parts."""
        self._create()  # Someone may have cleared the cache by deleting the folder.
        with locked(self.path):
            self.refresh()
            try:
                yield
            finally:
                self._keep([each for each in self.records.values() if each.parts.keys() <= self._files])

    # The methods below must be called within `writing`.

    def capacity(self) -> int:
        """Returns the size limit in bytes, or less if the disk would otherwise fill up."""
        return min(self._limit, total_size(self.records.values()) + shutil.disk_usage(self.path).free * 9 // 10)

    def add(self, record: Record, replaced: Collection[Record], write_part: Callable[[Path], None]) -> None:
        """Makes room for a record, and writes it with the parts that are missing. Only then deletes the `replaced`."""
        others = [each for each in self.records.values() if each not in replaced]
        kept = self._most_recent(others, self.capacity(), record)
        self._keep([*kept, *replaced], record.parts)
        for name in record.parts:
            if name not in self._files:
                write_part(self.path / name)
                self._files.add(name)
        prompt_files.write_record(self.path, record)
        self._files.add(record.name)
        self._keep([*kept, record])

    def trim(self) -> None:
        """Evicts records down to the size limit, which may be lower than when the folder was filled."""
        self._keep(self._most_recent(list(self.records.values()), self._limit))

    def _most_recent(self, records: list[Record], capacity: int, new: Record | None = None) -> list[Record]:
        """Returns the records that remain after LRU eviction has made room for `new`."""
        counted = [*records, new] if new else records
        if (excess := total_size(counted) - capacity) <= 0:
            return records
        owners = Counter(name for record in counted for name in record.parts)
        kept = sorted(records, key=self._last_use, reverse=True)
        while kept and excess > 0:
            oldest = kept.pop()
            owners.subtract(oldest.parts.keys())
            excess -= oldest.size + sum(size for name, size in oldest.parts.items() if not owners[name])
        return kept

    def _last_use(self, record: Record) -> int:
        return (self.path / record.name).stat().st_mtime_ns

    def _keep(self, records: Collection[Record], parts: Collection[str] = ()) -> None:
        """Deletes all of the cache's files but these records, their parts, and these other parts."""
        self.records = {record.name: record for record in records}
        unused = self._files.difference(self.records, parts, *(record.parts for record in records))
        for name in sorted(unused, key=lambda name: not name.endswith(RECORD)):
            (self.path / name).unlink(missing_ok=True)
            self._files.discard(name)

    def _read(self, name: str) -> Record | None:
        try:
            return prompt_files.read_record(self.path / name)
        except FileNotFoundError:
            return None
        except (CheckpointError, OSError) as error:
            if not is_damage(error):
                raise
            _log.warning("The prompt cache ignores a file: %s", error)
            return None

    def _create(self) -> None:
        self.path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        self.path.mkdir(mode=0o700, exist_ok=True)
        status = self.path.lstat()
        if status.st_uid != os.geteuid() or not stat.S_ISDIR(status.st_mode):
            raise PermissionError(errno.EPERM, f"{self.path.name} in it is a link, or belongs to another user")
        if stat.S_IMODE(status.st_mode) != 0o700:
            self.path.chmod(0o700)


def total_size(records: Collection[Record]) -> int:
    """Returns the bytes of these records and their parts. A shared part counts once."""
    parts = {name: size for record in records for name, size in record.parts.items()}
    return sum(record.size for record in records) + sum(parts.values())


def is_damage(error: Exception) -> bool:
    """Tells whether an error means that a file will never be readable, unlike "too many open files", for example."""
    is_permanent = isinstance(error, OSError) and error.errno in (errno.EIO, errno.EACCES)
    return is_permanent or isinstance(error, CheckpointError)
