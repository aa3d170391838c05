"""Modules that the pickles of earlier releases name, and where to find their classes now.

Newer pickles name only `mds._restore`, so these tables never grow.
"""

import importlib
import sys
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType

_FEED_MODULES = (
    *(f"mds.dataset.feeding.{name}" for name in ("feed", "reading", "shapes")),
    *(f"mds.sampling.feeding.{name}" for name in ("bookmark", "laps", "mixture", "plan", "pools")),
    "mds.sampling.partial_orders",
)
_MOVED = {
    "mds.core.source": "mds.sources.memory",
    **dict.fromkeys(_FEED_MODULES, "mds.old_names.feeds"),
}
_PACKAGES = {"mds.dataset.feeding", "mds.sampling.feeding"}


class _OldModules(MetaPathFinder, Loader):
    def find_spec(self, name: str, path: object, target: object = None) -> ModuleSpec | None:
        is_package = name in _PACKAGES
        return (
            ModuleSpec(name, self, is_package=is_package) if is_package or name in _MOVED else None
        )

    def exec_module(self, module: ModuleType) -> None:
        if home := _MOVED.get(module.__name__):
            found = vars(importlib.import_module(home))
            vars(module).update({name: found[name] for name in found if name[:2] != "__"})


def install() -> None:
    sys.meta_path.append(_OldModules())
