"""What the states of all releases share: the bounds of their numbers, and their parsing."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated, TypeAlias

import msgspec

from mds.base.errors import SchemaError

StoredCount: TypeAlias = Annotated[int, msgspec.Meta(ge=0, lt=1 << 62)]
StoredPositive: TypeAlias = Annotated[int, msgspec.Meta(ge=1, lt=1 << 62)]


@contextmanager
def parsing_state() -> Iterator[None]:
    try:
        yield
    except msgspec.ValidationError as error:
        raise SchemaError(f"state must be what state_dict() returned ({error})") from None
