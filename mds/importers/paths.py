"""The local files that a reader's argument names."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from mds.base.errors import SchemaError
from mds.core.display import natural_order
from mds.storage.io import globs
from mds.storage.io.local import LocalLocation
from mds.storage.io.targets import PathLike, to_location

OPEN_IT = "read it with mds.load or mds.open"
LOAD_NPY = "pass np.load(path) to mds.MultiDataSet"


def local_path(path: PathLike) -> Path:
    location = to_location(path)
    if not location.local_path:
        raise SchemaError(f"{location.name}: this reader takes local files", "download it first")
    return Path(location.name)


def one_or_more(paths: Any) -> list[Any]:
    """An argument that is a path or a list of them. `checked` has made any iterable a list."""
    if isinstance(paths, list) and not paths:
        raise SchemaError("the list of paths is empty", "name at least one file")
    return paths if isinstance(paths, list) else [paths]


def expand(paths: PathLike | Iterable[PathLike], in_folder: str) -> list[Path]:
    """Files, the matches of globs, and for a folder the files in it that match `in_folder`."""
    files = []
    for path in map(local_path, one_or_more(paths)):
        if path.is_dir():
            path /= in_folder
        elif path.exists():
            files.append(path)
            continue
        matches = [Path(location.name) for location in LocalLocation(str(path)).matches()]
        if not (found := [match for match in matches if match.is_file()]):
            raise globs.no_match(str(path))
        files += sorted(found, key=natural_order)
    return files
