"""Options that several commands share, each declared once."""

import inspect
import json
from collections.abc import Callable, Iterable
from dataclasses import dataclass, fields, is_dataclass
from typing import Annotated, Any

import typer
from typer import Argument, BadParameter, Option

from mds.core.field import TimeAxis
from mds.dataset import api
from mds.dataset.sets import LazyDataSet
from mds.storage.layout.limits import Limits

Sources = Annotated[
    list[str],
    Argument(metavar="SOURCE...", help="Files, Zarr stores, folders or patterns; paths or URLs."),
]
StorageOptions = Annotated[
    list[str] | None,
    Option(
        "--storage-option",
        "-S",
        metavar="KEY=VALUE",
        help="An fsspec option for URLs, such as anon=true. Repeatable.",
    ),
]
Fields = Annotated[
    list[str] | None, Option("--field", metavar="NAME", help="Keep only this field. Repeatable.")
]
TimeAxes = Annotated[
    list[str] | None,
    Option(
        metavar="[FIELD=]AXIS",
        help="The axis of time: of one field (repeatable), or of every rank-3 field with none.",
    ),
]
DropAttr = Annotated[
    list[str] | None, Option(metavar="KEY", help="Leave out this attr. Repeatable.")
]
AsJson = Annotated[bool, Option("--json", help="Print the result as JSON.")]
Seed = Annotated[
    int | None,
    Option(metavar="N", min=0, max=2**32 - 1, help="By default one is drawn, and printed."),
]


def pairs(given: Iterable[str] | None, option: str) -> dict[str, str]:
    """The entries of a repeated `KEY=VALUE` option."""
    split = [entry.partition("=") for entry in given or ()]
    if not all(key and equals for key, equals, _ in split):
        # The message leaves the entry out, as it may be a secret.
        raise BadParameter("expected a name, then = and a value", param_hint=option)
    entries = {key: value for key, _, value in split}
    if len(entries) < len(split):
        raise BadParameter("a name is given twice", param_hint=option)
    return entries


def to_storage_options(given: list[str] | None) -> dict[str, Any]:
    def parsed(value: str) -> Any:
        try:
            return json.loads(value.lower() if value in ("True", "False") else value)
        except ValueError:
            return value

    return {key: parsed(value) for key, value in pairs(given, "--storage-option").items()}


def _counts(given: Iterable[str] | None, option: str) -> dict[str, int]:
    entries = pairs(given, option)
    for value in entries.values():
        if not value.isdecimal():
            raise BadParameter(f"expected a whole number, found {value!r}", param_hint=option)
    return {key: int(value) for key, value in entries.items()}


def to_time_axis(given: list[str] | None) -> TimeAxis:
    if given and len(given) == 1 and given[0].isdecimal():
        return int(given[0])
    return _counts(given, "--time-axis") or None


@dataclass(frozen=True, kw_only=True)
class Reading:
    """How files are read."""

    storage_option: StorageOptions = None
    limit: Annotated[
        list[str] | None,
        Option(metavar="NAME=N", help="Change a limit on what a file may ask for. Repeatable."),
    ] = None

    @property
    def limits(self) -> Limits:
        chosen, names = _counts(self.limit, "--limit"), [each.name for each in fields(Limits)]
        for name in chosen.keys() - names:
            raise BadParameter(f"{name!r} is not among {', '.join(names)}", param_hint="--limit")
        return Limits(**chosen)

    def options(self) -> dict[str, Any]:
        """The keywords for the library's call."""
        return {"storage_options": to_storage_options(self.storage_option), "limits": self.limits}


@dataclass(frozen=True, kw_only=True)
class Merging(Reading):
    """How several sources become one set."""

    time_axis: TimeAxes = None
    promote: Annotated[bool, Option("--promote", help="Widen dtypes that differ.")] = False
    drop_attr: DropAttr = None

    def options(self) -> dict[str, Any]:
        return super().options() | {
            "time_axis": to_time_axis(self.time_axis),
            "promote": self.promote,
            "drop_attrs": self.drop_attr or False,
        }


@dataclass(frozen=True, kw_only=True)
class Inputs(Merging):
    sources: Sources
    field: Fields = None
    version: Annotated[
        str | None,
        Option(metavar="N", help="Of a shard set: its number or its name. By default the newest."),
    ] = None

    def open(self) -> LazyDataSet:
        fields = self.field or None
        return api.open(self.sources, version=self.version, fields=fields, **self.options())


def add_commands(app: typer.Typer, commands: Iterable[Any]) -> None:
    for command in commands:
        # A paragraph that starts with \b keeps its line breaks.
        text = inspect.cleandoc(command.__doc__ or "").replace("Example:", "\b\nExample:")
        app.command(command.__name__, help=text)(_with_groups(command))


def _with_groups(command: Callable[..., None]) -> Callable[..., None]:
    """`command` as Typer needs it: a parameter that is a dataclass stands for its fields."""
    own = inspect.signature(command).parameters
    groups = {
        name: inspect.signature(each.annotation).parameters
        for name, each in own.items()
        if isinstance(each.annotation, type) and is_dataclass(each.annotation)
    }
    flat = {
        name: each.replace(kind=each.KEYWORD_ONLY)
        for outer in sorted(own, key=groups.__contains__)  # Its own options lead its help.
        for name, each in groups.get(outer, {outer: own[outer]}).items()
    }

    def run(**given: Any) -> None:
        built = {
            name: own[name].annotation(**{member: given[member] for member in members})
            for name, members in groups.items()
        }
        command(**{name: (built if name in built else given)[name] for name in own})

    run.__signature__ = inspect.Signature(list(flat.values()))  # type: ignore[attr-defined]
    run.__annotations__ = {name: each.annotation for name, each in flat.items()}
    return run
