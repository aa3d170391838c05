"""The attrs that several sets merge to."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from copy import copy
from typing import Any, TypeAlias

from mds.base.arguments import Names, listed
from mds.base.errors import SchemaError
from mds.core import messagepack
from mds.core.merge.window_mark import WINDOWS, WindowMark

DropAttrs: TypeAlias = bool | Names
"""The keys to leave out; or `True` for those on which the inputs disagree."""


class UnitedAttrs:
    """The attrs of several sets. Values that disagree are an error, unless they are dropped."""

    def __init__(self, drop: DropAttrs = False) -> None:
        self._drops_any = drop is True
        self._dropped = set() if isinstance(drop, bool) else set(listed(drop))
        self.kept: dict[str, Any] = {}
        self._owners: dict[str, str] = {}

    def united_with(
        self, inputs: Mapping[bytes, str], ignored: Collection[str] = ()
    ) -> UnitedAttrs:
        """`inputs` has encoded attrs, each with the name of a set that has them."""
        united = copy(self)
        united.kept, united._owners = dict(self.kept), dict(self._owners)
        united._dropped = set(self._dropped)
        for encoded, name in inputs.items():
            for key, value in messagepack.decode(encoded).items():
                if key not in united._dropped and key not in ignored:
                    united._add(key, value, name)
        return united

    def _add(self, key: str, value: Any, name: str) -> None:
        kept, owner = self.kept.setdefault(key, value), self._owners.setdefault(key, name)
        if messagepack.canonical(kept) == messagepack.canonical(value):
            return
        if key == WINDOWS:
            self.kept[key] = WindowMark.of(kept).merged_with(WindowMark.of(value))._asdict()
            return
        if not self._drops_any:
            raise SchemaError(
                f"attrs[{key!r:.200}] is {kept!r:.40} in {owner}, but {value!r:.40} in {name}",
                f"make them agree, or leave it out with drop_attrs={[key]!r:.200}",
            )
        self._dropped.add(key)
        del self.kept[key]

    def encoded(self) -> bytes:
        return messagepack.encode_attrs(self.kept)


def changed_attrs(attrs: Mapping[str, Any], changes: Any) -> bytes:
    """Encoded, with `changes` merged in by key. `None` removes a key, or all of them."""
    if isinstance(changes, Mapping):
        removed = {key for key, value in changes.items() if value is None}
        changes = {key: value for key, value in {**attrs, **changes}.items() if key not in removed}
    return messagepack.encode_attrs(changes)
