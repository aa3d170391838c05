"""Where commands write: never over something by accident, and never in part."""

import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from enum import StrEnum
from typing import Annotated, Any

from typer import BadParameter, Option

from mds.base.cached import cached
from mds.base.errors import LockedError
from mds.cli import signals, terminal
from mds.cli.options import StorageOptions, to_storage_options
from mds.core.display import counted
from mds.dataset.sets import DataSet, source_of
from mds.storage.formats import SUFFIXES, format_by_suffix
from mds.storage.io.locations import Location
from mds.storage.io.remote.urls import shown
from mds.storage.io.searches import Search
from mds.storage.io.targets import to_location
from mds.storage.save import VIEW_SUFFIX, Destination, SaveOptions


class CompressionName(StrEnum):
    zstd = "zstd"
    lz4 = "lz4"
    none = "none"


Force = Annotated[bool, Option("--force", "-f", help="Replace an output that exists.")]
Compression = Annotated[
    CompressionName | None,
    Option(help="How to compress the output. By default not at all, or as its history is."),
]
BlockBytes = Annotated[
    int | None,
    Option(metavar="N", min=1, max=1 << 30, help="The size of an .mds file's blocks."),
]


def file_options(compression: CompressionName | None, block_bytes: int | None) -> dict[str, Any]:
    """The keywords for the library's call. Those that were not given are left to its defaults."""
    options: dict[str, Any] = {"block_bytes": block_bytes} if block_bytes else {}
    if compression:
        options["compression"] = None if compression == CompressionName.none else compression.value
    return options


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
                f"{self.name} exists; pass --force to replace it", param_hint="--output"
            )

    @property
    def name(self) -> str:
        return shown(self.output)

    @property
    def storage_options(self) -> dict[str, Any]:
        return to_storage_options(self.storage_option)

    @cached
    def location(self) -> Location:
        return to_location(self.output, self.storage_options)

    @cached
    def is_stream(self) -> bool:
        return self.location.is_stream()

    @cached
    def is_taken(self) -> bool:
        """Whether there was something to lose when the command began."""
        return self.location.holds_data()

    @property
    def suffix(self) -> str:
        return os.path.splitext(self.location.base_name)[1].lower()

    def require_apart_from(self, inputs: Iterable[str | None]) -> None:
        for name in filter(None, inputs if self.is_taken else ()):
            if to_location(name, self.storage_options).resolved() == self.location.resolved():
                raise BadParameter(
                    f"{self.name} is also an input; write to another path", param_hint="--output"
                )

    def require_outside(self, inputs: Sequence[str | None]) -> None:
        """As `require_apart_from`, for a reader's inputs, which may be patterns or folders."""
        self.require_apart_from(inputs)
        for name in filter(None, inputs):
            location = to_location(name, self.storage_options)
            if not location.exists():
                Search(location).refuse_as_source(self.location)
            elif (
                self.is_taken and self.suffix not in SUFFIXES and self.location.is_within(location)
            ):
                raise BadParameter(
                    f"{self.name} is among the inputs; write to another path", param_hint="--output"
                )

    def tell(self, *pieces: terminal.Piece) -> None:
        """Print a result, out of the way of data that goes to a pipe."""
        terminal.show(*pieces, on_stderr=self.is_stream)

    def tell_written(self, examples: int, detail: str = "") -> None:
        self.tell(f"wrote {counted(examples, 'example')} to ", (self.name, "bold"), detail)


@dataclass(frozen=True, kw_only=True)
class SetOutput(Output):
    """An output that holds a set, with the options for storing one."""

    compression: Compression = None
    block_bytes: BlockBytes = None

    @property
    def codec(self) -> Any:
        return self.options().get("compression")

    def options(self) -> dict[str, Any]:
        return file_options(self.compression, self.block_bytes)

    @contextmanager
    def clearing_up(self) -> Iterator[None]:
        """After a failure, remove what is left of a new shard set, or of a new store at a URL."""
        location = self.location
        is_new = not location.exists()
        try:
            yield
        except LockedError:
            raise  # What is there now is another job's.
        except BaseException:
            with suppress(OSError):
                if is_new and location.local_path:
                    os.rmdir(location.name)
                elif is_new and format_by_suffix(location).marker:
                    location.remove()
            raise

    def save(self, dataset: DataSet, *, format: Any = None) -> None:
        with self.staged(dataset, format=format):
            pass

    @contextmanager
    def staged(self, dataset: DataSet, *, format: Any = None) -> Iterator[None]:
        """Write `dataset` now, and let it appear only if the block ends well."""
        saving = SaveOptions(
            format=format,
            compression=self.codec,
            block_bytes=self.block_bytes,
            storage_options=self.storage_options,
        )
        with self.clearing_up(), ExitStack() as staged:
            with terminal.progress("writing") as progress:
                source, is_view = source_of(dataset), self.suffix == VIEW_SUFFIX and not format
                destination = Destination(self.output, saving, progress, is_view)
                if is_view:
                    staged.enter_context(destination.staged_view(source, dataset.version))
                else:
                    staged.enter_context(destination.staged(source))
            yield


def save_together(outputs: Sequence[SetOutput], datasets: Sequence[DataSet]) -> None:
    """Write all before any appears, as a new training set may overlap an old test set."""
    with ExitStack() as staged:
        for output, dataset in zip(outputs, datasets, strict=True):
            staged.enter_context(output.staged(dataset))
        with signals.ignored():
            staged.close()
