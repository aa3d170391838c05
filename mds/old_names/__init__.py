"""Modules that the pickles of earlier releases name, and where to find their classes now.

Newer pickles name only `mds._restore`, so these tables never grow.
"""

import importlib
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType

_FEED_MODULES = (
    *(f"mds.dataset.feeding.{name}" for name in ("feed", "reading", "shapes")),
    *(f"mds.sampling.feeding.{name}" for name in ("bookmark", "laps", "mixture", "plan", "pools")),
    *(f"mds.sampling.{name}" for name in ("cursor", "partial_orders", "schedule")),
    "mds.dataset.batching",
    "mds.keras.epochs",
)
_MOVED = {
    "mds.core.source": "mds.sources.memory",
    **dict.fromkeys(_FEED_MODULES, "mds.old_names.feeds"),
    **dict.fromkeys(("mds.torch.feeding", "mds.torch.loaders"), "mds.old_names.torch_loaders"),
}
_PACKAGES = {"mds.dataset.feeding", "mds.sampling.feeding"}


class _OldModules:
    """A finder and loader. It does without `importlib.abc`, which is slow to import."""

    def find_spec(self, name: str, path: object, target: object = None) -> ModuleSpec | None:
        if name not in _MOVED and name not in _PACKAGES:
            return None
        return ModuleSpec(name, self, is_package=name in _PACKAGES)  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        """Python makes the module."""

    def exec_module(self, module: ModuleType) -> None:
        if home := _MOVED.get(module.__name__):
            found = vars(importlib.import_module(home))
            vars(module).update({name: found[name] for name in found if name[:2] != "__"})


def install() -> None:
    sys.meta_path.append(_OldModules())
