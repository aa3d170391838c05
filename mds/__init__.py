"""A container for training data: features, labels and masks in checksummed, crash-safe files."""

import lazy_loader as _lazy_loader

from mds import old_names as _old_names
from mds.base import threads as _threads  # noqa: F401  # Too late to import in an exit handler.

__version__ = "2.0.0"

__getattr__, _, _names = _lazy_loader.attach_stub(__name__, __file__)

# Without the frameworks: `help` and `import *` fetch every name, and those may not be installed.
__all__ = [
    name for name in _names if name not in ("keras", "ray", "torch", "transformers", "_restore")
]

_old_names.install()


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
