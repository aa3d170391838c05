"""Modules that the pickles of earlier releases name, and where their classes are now.

Newer pickles name only `mds._restore`, so these tables never grow.
"""

import importlib
import sys
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType

_MOVED = {
    "mds.core.source": "mds.sources.memory",
    "mds.dataset.feeding.feed": "mds.dataset.feed",
    "mds.dataset.feeding.reading": "mds.loader.reading",
    "mds.dataset.feeding.shapes": "mds.loader.shapes",
    "mds.sampling.feeding.bookmark": "mds.loader.bookmark",
    "mds.sampling.feeding.laps": "mds.sampling.plans.laps",
    "mds.sampling.feeding.mixture": "mds.sampling.plans.mixture",
    "mds.sampling.feeding.plan": "mds.sampling.plans.plan",
    "mds.sampling.feeding.pools": "mds.sampling.plans.pools",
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
