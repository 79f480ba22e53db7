"""A cache of the items that were used last."""

from collections import OrderedDict
from typing import Generic, TypeVar

from ktiree.runtime.process import new_lock

_Item = TypeVar("_Item")


class RecentItems(Generic[_Item]):
    """Keeps items up to a total size in bytes. Thread-safe."""

    def __init__(self, capacity: int) -> None:
        self._capacity, self._lock = capacity, new_lock()
        self._items = OrderedDict[str, tuple[_Item, int]]()

    def get(self, key: str) -> _Item | None:
        with self._lock:
            if key not in self._items:
                return None
            self._items.move_to_end(key)
            return self._items[key][0]

    def put(self, key: str, item: _Item, size: int) -> None:
        with self._lock:
            self._items[key] = item, size
            while sum(size for _, size in self._items.values()) > self._capacity:
                self._items.popitem(last=False)
