"""The type variables that tell users' type checkers what fields and batches hold."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    # Python's own takes no default before 3.13. Type checkers bring this module with them.
    from typing_extensions import TypeVar

    from mds.core.ragged import Values

    # The values of a field; the same, where a set of any kind will do; and a batch.
    V = TypeVar("V", covariant=True, default=Values)
    AnyV = TypeVar("AnyV", covariant=True, default=Any)
    B = TypeVar("B", covariant=True, default=Any)
else:
    from typing import TypeVar

    V = TypeVar("V", covariant=True)
    AnyV = TypeVar("AnyV", covariant=True)
    B = TypeVar("B", covariant=True)
