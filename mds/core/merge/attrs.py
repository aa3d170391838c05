"""The attrs that several sets merge to."""

from collections.abc import Iterable, Mapping
from typing import Any

from mds.core import messagepack
from mds.core.errors import warn


class UnitedAttrs:
    """The attrs of several sets. A key whose values disagree is dropped, with a warning."""

    def __init__(self, encoded: Iterable[bytes] = ()) -> None:
        self._kept: dict[str, Any] = {}
        self._dropped: set[str] = set()
        for attrs in dict.fromkeys(encoded):
            self._add(attrs)

    def united_with(self, encoded: bytes) -> "UnitedAttrs":
        united = UnitedAttrs()
        united._kept, united._dropped = dict(self._kept), set(self._dropped)
        united._add(encoded)
        return united

    def _add(self, encoded: bytes) -> None:
        for key, value in messagepack.decode(encoded).items():
            if key in self._dropped:
                continue
            kept = self._kept.setdefault(key, value)
            if messagepack.canonical(kept) != messagepack.canonical(value):
                warn(f"attrs[{key!r}] is dropped: inputs disagree ({kept!r:.40}, {value!r:.40})")
                self._dropped.add(key)
                del self._kept[key]

    def encoded(self) -> bytes:
        return messagepack.encode_attrs(self._kept)


def changed_attrs(attrs: Mapping[str, Any], changes: Any) -> bytes:
    """Encoded, with `changes` merged in by key. `None` removes a key, or all of them."""
    if isinstance(changes, Mapping):
        removed = {key for key, value in changes.items() if value is None}
        changes = {key: value for key, value in {**attrs, **changes}.items() if key not in removed}
    return messagepack.encode_attrs(changes)
