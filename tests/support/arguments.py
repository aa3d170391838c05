"""Giving each parameter of each public call a wrong value."""

import ast
import re
from pathlib import Path

import pytest

import mds

_API = Path(__file__).parents[1] / "api.txt"
FRAMEWORKS = ("mds.torch.", "mds.keras.", "mds.ray.", "mds.transformers.")

_FLAGS = {
    *("shuffle", "pad", "sync", "promote", "replace", "by_field", "normalize", "nested"),
    *("non_blocking", "use_multiprocessing", "descending", "resume", "flat"),
    *("upright", "skip_broken"),
}
_COUNTS = {
    *("batch_size", "n", "epochs", "rank", "world_size", "window_bytes", "shards", "memory"),
    *("seed", "steps", "workers", "num_workers", "max_queue_size", "shard_rows"),
    *("block_bytes", "k", "size", "stride", "length", "epoch", "pad_multiple", "rate", "channels"),
    *("gap", "horizon", "step", "strip_steps", "max_bytes"),
}
_WORDS = {
    "mode",
    "format",
    "compression",
    "last",
    "order",
    "split",
    "executor",
    "missing",
    "overlong",
    "kind",
    "on_damage",
}
# A comparison with anything else is False, as `==` is.
_TAKE_ANYTHING = {"mds.LazyDataSet.equals other", "mds.MultiDataSet.equals other"}


def public_parameters():
    """Each call in api.txt, with each of its parameters."""
    for name, listed in re.findall(r"^([\w.]+)\((.*)\)$", _API.read_text("utf-8"), re.MULTILINE):
        found = ast.parse(f"def f({listed.replace('<unchanged>', '0')}): ...").body[0].args
        for each in [*found.args, *found.kwonlyargs]:
            if f"{name} {each.arg}" not in _TAKE_ANYTHING:
                yield name, each.arg


def parameters_of(prefixes):
    found = [each for each in public_parameters() if each[0].startswith(prefixes)]
    return pytest.mark.parametrize(("name", "parameter"), found)


def _wrong_values(name, parameter):
    yield object()
    if name == "mds.Limits" or parameter in ("rtol", "atol"):
        yield from (-1, "1", True, float("nan"))
    elif parameter in _FLAGS or (parameter == "metadata" and name.endswith(("equals", ".Dataset"))):
        yield from ("False", 128, None, 0.5)
    elif parameter in _COUNTS:
        yield from (-1, 1.5, "2", True)
    elif parameter in _WORDS:
        yield from ("other", 1, ["w"])
    elif parameter in ("fields", "only", "inputs", "outputs"):
        yield from (1, [1], "no such name")
    elif parameter in ("sources", "source", "paths", "path", "target", "folder", "out"):
        yield from (3, [3])
    elif parameter in ("progress", "limits", "storage_options"):
        yield from (True, "text")


def check_refused(call, good, name, parameter):
    """The call works with `good`, and names the parameter when only that is wrong."""
    call(**good)
    for wrong in _wrong_values(name, parameter):
        with pytest.raises((mds.MdsError, IndexError), match=rf"\b{parameter}\b"):
            call(**good | {parameter: wrong})
