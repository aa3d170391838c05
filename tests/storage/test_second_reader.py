"""The spec is enough: a reader that shares no code with `mds` agrees with the fixtures."""

import ast
import json
import math
from base64 import b64decode
from pathlib import Path

import msgspec
import numpy as np
import pytest

from spec import reader

FIXTURES = Path(__file__).parents[2] / "fixtures"
GOOD = sorted(FIXTURES.glob("v*/*.mds"))
BROKEN = sorted(FIXTURES.glob("v*/broken/*.mds"))


def to_json(value):
    """Put a value in the form that the fixtures' READMEs describe."""
    if isinstance(value, np.ndarray):
        return {
            "dtype": type_name(value.dtype),
            "shape": list(value.shape),
            "elements": elements(value),
        }
    if isinstance(value, dict):
        return {key: to_json(child) for key, child in value.items()}
    if isinstance(value, list):
        return [to_json(child) for child in value]
    if isinstance(value, complex):
        return to_json([value.real, value.imag])
    if isinstance(value, bytes):
        return {"$bytes": value.hex()}
    if isinstance(value, float) and not math.isfinite(value):
        return {"$float": str(value)}
    return value


def type_name(dtype):
    return dtype.str[1:] if dtype.kind in "US" else dtype.name


def elements(array):
    return to_json((array.view("int64") if array.dtype.kind in "mM" else array).ravel().tolist())


def describe(field):
    keys = ["name", "role", "time_axis", "classes", "pad_value", "offsets", "values", "mask"]
    described = to_json({key: field[key] for key in keys})
    if field["values"].dtype == object:
        described["values"]["dtype"] = field["dtype"]
    if field["mask_offsets"] is not None:
        described["mask"]["offsets"] = field["mask_offsets"]
    if field["pad_value"] is not None:
        described["pad_value"] = element(b64decode(field["pad_value"]), field["dtype"])
    return described


def element(data, dtype):
    if dtype in ("text", "bytes"):
        return to_json(data.decode() if dtype == "text" else data)
    [value] = elements(np.frombuffer(data, dtype))
    return value


def name(path):
    return path.relative_to(FIXTURES).with_suffix("").as_posix()


def text(value):
    """Unlike `==`, text tells 0.0 from -0.0, and 1 from 1.0 and True."""
    return json.dumps(value, sort_keys=True, indent=1)


@pytest.mark.parametrize("version", ["v1", "v1_1"])
def test_fixtures_are_found(version):
    assert FIXTURES / version in {path.parent for path in GOOD}
    assert FIXTURES / version / "broken" in {path.parent for path in BROKEN}


@pytest.mark.parametrize("path", GOOD, ids=name)
def test_reads_fixture(path):
    found = reader.read(path)
    described = to_json({key: found[key] for key in ["examples", "attrs", "metadata"]})
    described["fields"] = [describe(field) for field in found["fields"]]
    assert text(described) == text(json.loads(path.with_suffix(".json").read_bytes()))


@pytest.mark.parametrize("path", BROKEN, ids=name)
def test_refuses_broken_fixture(path):
    error = json.loads(path.with_suffix(".json").read_bytes())["error"]
    words = "upgrade" if error == "UnsupportedVersionError" else "^(?!.*upgrade)"
    with pytest.raises((ValueError, msgspec.DecodeError), match=words):
        reader.read(path)


def test_reader_is_short():
    assert len(Path(reader.__file__).read_bytes().splitlines()) <= 242


def test_reader_does_not_import_mds():
    modules = []
    for node in ast.walk(ast.parse(Path(reader.__file__).read_bytes())):
        if isinstance(node, ast.Import):
            modules += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0
            modules.append(node.module)
    assert "mds" not in {module.partition(".")[0] for module in modules}
