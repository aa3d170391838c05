"""Errors for stored bytes that cannot be read, with the same words in every format."""

import numpy as np

from mds.base.errors import CorruptFileError, FormatError, UnsupportedVersionError
from mds.core.dtypes import Array

# A flipped bit can make a manifest look foreign or newer, as well as damaged.
UNREADABLE_MANIFEST = (CorruptFileError, FormatError, UnsupportedVersionError)


class IsAViewError(FormatError):
    """A view was read as a file of rows."""


def needs_upgrade(what: str) -> UnsupportedVersionError:
    return UnsupportedVersionError(
        f"it uses {what}, which this release does not know", "upgrade multidataset"
    )


def malformed(what: str, problem: object) -> CorruptFileError:
    """For bytes that pass their checksum and still break a rule."""
    return CorruptFileError(
        f"{what} is malformed ({problem})", "write the file again from its source"
    )


def damaged(problem: str) -> CorruptFileError:
    """For bytes that are missing or fail their checksum."""
    return CorruptFileError(
        problem,
        "restore it from a copy, or try `mds recover`, which needs a manifest that is still whole",
    )


def require(condition: Array | np.bool_ | bool, problem: str) -> None:
    """Refuse the manifest unless the condition holds for every entry."""
    if not np.all(condition):
        raise malformed("the manifest", problem)
