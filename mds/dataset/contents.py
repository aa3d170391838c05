"""The attributes by which users get at a set's fields, metadata and size."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import Any, Generic, Literal, overload

from mds.base.arguments import checked
from mds.base.cached import computed
from mds.core.field import Field, assemble
from mds.core.generics import V
from mds.core.schema import FieldSchema, Key, Role, Schema
from mds.ops.reading import flattened
from mds.sources.accessors import ByField, Metadata
from mds.sources.base import Source
from mds.sources.streaming import field_bytes


class Contents(ABC, Generic[V]):
    _source: Source

    @abstractmethod
    def _column(self, key: Key) -> Any: ...

    @computed
    def schema(self) -> Schema:
        """Names, roles, dtypes, shapes and mask slots, without data."""
        return self._source.schema

    def _values(self, field: FieldSchema) -> Any:
        return self._column(field.values_key)

    def _mask(self, field: FieldSchema) -> Any:
        return None if field.mask is None else self._column(field.mask_key)

    def _fields_of(self, role: Role | None) -> dict[str, FieldSchema]:
        return self._source.schema.by_role[role]

    @computed
    def features(self) -> ByField[V]:
        """The features' values, by name or by position."""
        return ByField(self._fields_of("feature"), self._values)

    @computed
    def labels(self) -> ByField[V]:
        """The labels' values, by name or by position."""
        return ByField(self._fields_of("label"), self._values)

    @computed
    def features_masks(self) -> ByField[V | None]:
        """For each feature, its mask or `None`."""
        return ByField(self._fields_of("feature"), self._mask)

    @computed
    def labels_masks(self) -> ByField[V | None]:
        """For each label, its mask or `None`."""
        return ByField(self._fields_of("label"), self._mask)

    @computed
    def fields(self) -> ByField[Field[V]]:
        """Every feature and label, with its mask and options."""
        return ByField(self._fields_of(None), lambda f: assemble(f, self._values(f), self._mask(f)))

    @property
    def metadata(self) -> Sequence[Any] | None:
        """One item for each example, or `None`. Items are copies: change them with `replace`."""
        return Metadata(self._source) if self.schema.has_metadata else None

    @property
    def attrs(self) -> Mapping[str, Any]:
        """Facts about the whole set."""
        return MappingProxyType(self.schema.attrs)

    def to_dict(self) -> dict[str, V]:
        """Each field's values by its name, and each mask as `<name>_mask`."""
        fields = self.schema.fields
        return flattened(
            {f.name: self._values(f) for f in fields}, {f.name: self._mask(f) for f in fields}
        )

    @property
    def has_masks(self) -> bool:
        return any(field.mask is not None for field in self.schema.fields)

    @property
    def nbytes(self) -> int:
        """The bytes that values, offsets and masks take in memory."""
        return self.memory_footprint()

    @overload
    def memory_footprint(self, by_field: Literal[False] = False) -> int: ...
    @overload
    def memory_footprint(self, by_field: Literal[True]) -> dict[str, int]: ...
    @checked
    def memory_footprint(self, by_field: bool = False) -> int | dict[str, int]:
        """`nbytes` under its name in ND4J. With `by_field`, a dict by name."""
        sizes = field_bytes(self._source)
        return sizes if by_field else sum(sizes.values())

    def __len__(self) -> int:
        return self._source.length
