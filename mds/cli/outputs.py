"""Where commands write: never over something by accident, and never in part."""

import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from enum import StrEnum
from typing import Annotated, Any

from typer import BadParameter, Option

from mds.cli import signals, terminal
from mds.cli.options import StorageOptions, to_storage_options
from mds.core.lazy import lazy
from mds.core.text import counted
from mds.dataset.sets import DataSet
from mds.storage import atomic
from mds.storage.places import LocalPlace, Place, naming_os_errors
from mds.storage.saving import require_file_name
from mds.storage.targets import to_place
from mds.storage.zarr.publishing import replaceable_root


class Codec(StrEnum):
    zstd = "zstd"
    lz4 = "lz4"
    none = "none"


Force = Annotated[bool, Option("--force", "-f", help="Replace an output that exists.")]
Compression = Annotated[Codec, Option(help="How to compress the output.")]


@dataclass(frozen=True, kw_only=True)
class Output:
    """A path to write to. It is checked before any work is done."""

    output: Annotated[str, Option("--output", "-o", metavar="PATH", help="A path or URL to write.")]
    force: Force = False
    storage_option: StorageOptions = None

    def __post_init__(self) -> None:
        if self.output in ("", "-"):
            raise BadParameter("give a path; for a pipe, /dev/stdout", param_hint="--output")
        if self.is_taken and not self.force:
            raise BadParameter(
                f"{self.output} exists; pass --force to replace it", param_hint="--output"
            )

    @lazy
    def place(self) -> Place:
        return to_place(self.output, to_storage_options(self.storage_option))

    @lazy
    def is_stream(self) -> bool:
        return isinstance(self.place, LocalPlace) and self.place.is_stream()

    @lazy
    def is_taken(self) -> bool:
        """Whether there was something to lose when the command began."""
        return self.place.holds_data()

    @property
    def suffix(self) -> str:
        return os.path.splitext(self.place.base_name)[1].lower()

    def require_apart_from(self, inputs: Iterable[str | None]) -> None:
        options = to_storage_options(self.storage_option)
        for name in filter(None, inputs if self.is_taken else ()):
            if to_place(name, options).resolved() == self.place.resolved():
                raise BadParameter(
                    f"{self.output} is also an input; write to another path", param_hint="--output"
                )

    def tell(self, *pieces: terminal.Piece) -> None:
        """Print a result, out of the way of data that goes to a pipe."""
        terminal.show(*pieces, on_stderr=self.is_stream)

    def tell_written(self, examples: int, detail: str = "") -> None:
        self.tell(f"wrote {counted(examples, 'example')} to ", (self.output, "bold"), detail)


@dataclass(frozen=True, kw_only=True)
class SetOutput(Output):
    """An output that is an `.mds` file or a Zarr store."""

    compression: Compression = Codec.none

    @property
    def codec(self) -> Any:
        return None if self.compression == Codec.none else self.compression.value

    @contextmanager
    def clearing_up(self) -> Iterator[None]:
        """After a failure, remove what is left of a new shard set, or of a new store at a URL."""
        place = self.place
        is_new = not place.exists()
        try:
            yield
        except BaseException:
            with suppress(OSError):
                if is_new and isinstance(place, LocalPlace):
                    os.rmdir(place.name)
                elif is_new and self.suffix == ".zarr":
                    place.remove()
            raise

    def save(self, dataset: DataSet, *, format: Any = None, target: Any = None) -> None:
        with self.clearing_up(), terminal.progress("writing") as progress:
            dataset.save(
                self.output if target is None else target,
                format=format,
                compression=self.codec,
                storage_options=to_storage_options(self.storage_option),
                progress=progress,
            )

    @contextmanager
    def staged(self, dataset: DataSet) -> Iterator[None]:
        """Write `dataset` now, and let it appear only if the block ends well."""
        place = self.place
        if self.suffix != ".zarr":
            require_file_name(self.output)
            with place.replacing(sync=True) as sink:
                self.save(dataset, target=sink)
                yield
        elif isinstance(place, LocalPlace):
            replaceable_root(place)
            with naming_os_errors(place.name), atomic.new_folder(place.name, sync=True) as folder:
                self.save(dataset, format="zarr", target=folder)
                yield
        else:
            with self.clearing_up():
                self.save(dataset)
                yield


def save_together(outputs: Sequence[SetOutput], datasets: Sequence[DataSet]) -> None:
    """All are written before any appears: a new training set beside an old test set would leak."""
    with ExitStack() as staged:
        for output, dataset in zip(outputs, datasets, strict=True):
            staged.enter_context(output.staged(dataset))
        with signals.ignored():
            staged.close()
