"""The type variables that tell users' type checkers what fields and batches hold."""

from typing import Any

from typing_extensions import TypeVar  # Python's own takes no default before 3.13.

from mds.core.ragged import Values

V = TypeVar("V", covariant=True, default=Values)
"""The values of a field."""
AnyV = TypeVar("AnyV", covariant=True, default=Any)
"""The same, where a set of any kind will do."""
B = TypeVar("B", covariant=True, default=Any)
"""A batch."""
