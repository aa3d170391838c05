"""What Hugging Face datasets says of a table's columns: class names, and the shapes of arrays."""

from __future__ import annotations

import json
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from mds.core.convert.choices import Path, dotted
from mds.core.convert.leaves import Leaf
from mds.core.dtypes import INT64, cast_exactly
from mds.core.field import check_codes


class HubFeatures:
    def __init__(self, features: Mapping[str, Any]) -> None:
        self._classes: dict[str, tuple[str, ...]] = {}
        self.shapes: dict[str, list[int | None]] = {}
        for name, feature in features.items():
            self._add((name,), feature)

    @classmethod
    def of_schema(cls, metadata: Mapping[bytes, bytes]) -> HubFeatures:
        with suppress(KeyError):
            return cls(json.loads(metadata[b"huggingface"])["info"]["features"] or {})
        return cls({})

    def _add(self, path: Path, feature: Any) -> None:
        if isinstance(feature, list):
            self._add(path, feature[0])
        elif not isinstance(kind := feature.get("_type"), str):
            for name, member in feature.items():
                self._add((*path, name), member)
        elif kind == "ClassLabel":
            self._classes[dotted(path)] = tuple(map(str, feature["names"]))
        elif "shape" in feature:
            self.shapes[dotted(path)] = list(feature["shape"])
        elif "feature" in feature:
            self._add(path, feature["feature"])

    def with_classes(self, leaf: Leaf) -> Leaf:
        classes = self._classes.get(dotted(leaf.path))
        if classes is None or leaf.dtype.kind not in "iu":
            return leaf
        codes, (present,) = cast_exactly(leaf.elements, INT64), leaf.present
        check_codes(
            codes := codes if present is None else np.where(present, codes, -1), classes, None
        )
        return replace(leaf, dtype=INT64, elements=codes, classes=classes)
