"""From a serialised Java list to plain values. Classes are only ever names: nothing is run.

`_OPENERS` lists the classes of the JDK that become plain values. Any other object becomes a dict of
its fields, and what its class writes by a method of its own is kept under "class data".
"""

import uuid
from collections.abc import Callable
from datetime import UTC, datetime, timedelta
from typing import Any, NoReturn

from javaobj.constants import TerminalCode, TypeCode
from javaobj.v2 import beans
from javaobj.v2.api import ObjectTransformer
from javaobj.v2.core import JavaStreamParser

from mds.base.errors import CorruptFileError, LimitError, MdsError, SchemaError
from mds.core.messagepack import MAX_DEPTH
from mds.core.strings import checked_text
from mds.importers.nd4j.layout import STREAM_MAGIC, Scanner, damaged, decode_text

MAX_SUPERCLASSES = 32
# Java writes a shared object once, but plain data repeats it. These bound that growth.
MAX_GROWTH, FREE_BYTES = 256, 16 << 20
_VALUE_BYTES = 16

# How Python and javaobj fail on a stream that is not what its class names promise.
_MALFORMED = (ValueError, TypeError, LookupError, AttributeError, OverflowError)


def _too_deep() -> LimitError:
    return LimitError(f"Java objects nest deeper than {MAX_DEPTH} levels")


class _Hooks(ObjectTransformer):  # type: ignore[misc]
    def create_instance(self, description: Any) -> None:
        # Each instance costs time for each of its superclasses, however few bytes it takes.
        for _ in range(MAX_SUPERCLASSES + 1):
            if (description := description.super_class) is None:
                return
        raise LimitError(f"a Java class has more than {MAX_SUPERCLASSES} superclasses")

    def load_array(self, reader: Any, type_code: int, size: int) -> bytes | None:
        scanner: Scanner = reader.file_descriptor
        scanner.require(size)
        return scanner.read(size) if type_code == TypeCode.TYPE_BYTE else None


class _Parser(JavaStreamParser):  # type: ignore[misc]
    def __init__(self, scanner: Scanner) -> None:
        super().__init__(scanner, [_Hooks()])
        self._scanner = scanner

    def read_one(self) -> Any:
        """Read one object. javaobj's `run` would read on, into a second stream in the file."""
        return self._read_content(self._scanner.integer("B"), False)

    def _read_new_string(self, type_code: int) -> Any:
        """javaobj's own decoder refuses U+D000 to U+D7FF, which is a part of Korean."""
        if type_code == TerminalCode.TC_REFERENCE:
            return super()._read_new_string(type_code)
        width = {TerminalCode.TC_STRING: "H", TerminalCode.TC_LONGSTRING: "Q"}[type_code]
        string = beans.JavaString(self._new_handle(), b"")
        string.value = decode_text(self._scanner.read(self._scanner.integer(width)))
        self._set_handle(string.handle, string)
        return string

    def _do_exception(self, type_code: int) -> NoReturn:
        raise CorruptFileError(
            f"Java gave up writing at byte {self._scanner.offset - 1:,}, as it does on an object "
            "that is not Serializable"
        )


def parse_stream(scanner: Scanner) -> Any:
    """The one object of the stream at the scanner."""
    if scanner.read(len(STREAM_MAGIC)) != STREAM_MAGIC:
        raise damaged(scanner.offset - len(STREAM_MAGIC), "a Java stream should start")
    try:
        return _Parser(scanner).read_one()
    except MdsError:
        raise
    except RecursionError:
        raise _too_deep() from None
    except _MALFORMED as error:
        raise damaged(scanner.offset, "the Java stream stops making sense") from error


def to_list(root: Any, stream_bytes: int) -> list[Any]:
    try:
        items, height = _Flattener(FREE_BYTES + MAX_GROWTH * stream_bytes).plain(root)
    except RecursionError:
        raise _too_deep() from None
    if height > 1 + MAX_DEPTH:
        raise _too_deep()
    if not isinstance(items, list):
        raise SchemaError(f"expected a list of the JDK, found {items!r:.80}")
    return items


class _Flattener:
    """Converts each object once, but charges for it every time that it appears."""

    def __init__(self, allowed_bytes: int) -> None:
        self._allowed, self._spent = allowed_bytes, 0
        # By an object's id: its value, height and cost, or None while it is being converted.
        self._seen: dict[int, tuple[Any, int, int] | None] = {}

    def plain(self, node: Any) -> tuple[Any, int]:
        """`node` as plain data, and the levels of lists and dicts in that."""
        if isinstance(node, beans.ParsedJavaContent):
            return self._object(node)
        self._charge(_VALUE_BYTES + (len(node) if isinstance(node, str | bytes) else 0))
        if not isinstance(node, list | dict):
            return checked_text(node) if isinstance(node, str) else node, 0
        if isinstance(node, dict):
            self._charge(sum(len(checked_text(key)) for key in node))
        children = node.values() if isinstance(node, dict) else node
        converted = [self.plain(child) for child in children]
        values = [value for value, _ in converted]
        height = 1 + max((height for _, height in converted), default=0)
        return dict(zip(node, values, strict=True)) if isinstance(node, dict) else values, height

    def _object(self, node: Any) -> tuple[Any, int]:
        if id(node) not in self._seen:
            self._seen[id(node)], before = None, self._spent
            value, height = self.plain(_opened(node))
            self._seen[id(node)] = value, height, self._spent - before
        elif known := self._seen[id(node)]:
            value, height, cost = known
            self._charge(cost)
        else:
            raise SchemaError(f"a Java object contains itself: {node.classdesc.name!r:.80}")
        return value, height

    def _charge(self, size: int) -> None:
        self._spent += size
        if self._spent > self._allowed:
            raise LimitError(
                f"shared Java objects would expand past {self._allowed:,} bytes, "
                f"over {MAX_GROWTH} times their size in the file"
            )


def _opened(node: Any) -> Any:
    """What a Java object holds, one level deep."""
    if isinstance(node, beans.JavaString):
        return node.value
    if isinstance(node, beans.JavaArray | beans.BlockData):
        return node.data
    if isinstance(node, beans.JavaEnum):
        return node.value
    if not isinstance(node, beans.JavaInstance):
        return node.name  # A class.
    name, fields = node.classdesc.name, dict[str, Any]()
    for owner, own in reversed(node.field_data.items()):
        for field, value in own.items():
            fields[f"{owner.name}.{field.name}" if field.name in fields else field.name] = value
    written = [item for items in node.annotations.values() for item in items]
    try:
        return _JDK_TYPES[name](fields, written)
    except _MALFORMED:  # An unknown class, or a known one that does not fit: keep all of it.
        return {"class": name, **fields, **({"class data": written} if written else {})}


def _objects(written: list[Any]) -> list[Any]:
    """What a collection wrote, without the sizes and capacities in between."""
    return [item for item in written if not isinstance(item, beans.BlockData)]


def _mapping(written: list[Any]) -> Any:
    """A dict if the keys are text, or else a list of pairs."""
    objects = _objects(written)
    pairs = list(zip(objects[::2], objects[1::2], strict=True))
    by_text = {key.value: value for key, value in pairs if isinstance(key, beans.JavaString)}
    return by_text if len(by_text) == len(pairs) else list(map(list, pairs))


def _big_integer(fields: dict[str, Any], _: object) -> int:
    magnitude = fields["magnitude"].data
    number = int(fields["signum"]) * int.from_bytes(magnitude[:9])
    if len(magnitude) > 8 or number < -(2**63):
        raise OverflowError
    return number


def _uuid(fields: dict[str, Any], _: object) -> str:
    high, low = (fields[half].to_bytes(8, signed=True) for half in ("mostSigBits", "leastSigBits"))
    return str(uuid.UUID(bytes=high + low))


def _date(_: object, written: list[Any]) -> str:
    since = timedelta(milliseconds=int.from_bytes(written[0].data[:8], signed=True))
    return (datetime.fromtimestamp(0, UTC) + since).isoformat(timespec="milliseconds")


def _wrappers(kinds: str) -> str:
    guards = ("Unmodifiable", "Synchronized")
    return " ".join(f"util.Collections${guard}{kind}" for guard in guards for kind in kinds.split())


# How to open a class, given its fields and what its writeObject method wrote.
_OPENERS: dict[str, Callable[[dict[str, Any], list[Any]], Any]] = {
    "lang.Boolean lang.Character lang.Byte lang.Short lang.Integer lang.Long lang.Float "
    "lang.Double": lambda fields, _: fields["value"],
    "math.BigInteger": _big_integer,
    "net.URI": lambda fields, _: fields["string"],
    "io.File": lambda fields, _: fields["path"],
    "util.UUID": _uuid,
    "util.Date": _date,
    "util.ArrayList util.LinkedList util.ArrayDeque util.HashSet util.LinkedHashSet "
    "util.concurrent.CopyOnWriteArrayList": lambda _, written: _objects(written),
    "util.TreeSet": lambda _, written: _objects(written)[1:],  # The items follow its comparator.
    "util.Vector": lambda fields, _: fields["elementData"][: fields["elementCount"]],
    "util.Arrays$ArrayList": lambda fields, _: fields["a"],
    "util.Collections$EmptyList util.Collections$EmptySet": lambda *_: [],
    "util.Collections$SingletonList util.Collections$SingletonSet": (
        lambda fields, _: [fields["element"]]
    ),
    _wrappers("Collection List RandomAccessList Set SortedSet"): lambda fields, _: fields["c"],
    "util.HashMap util.LinkedHashMap util.TreeMap util.Hashtable": (
        lambda _, written: _mapping(written)
    ),
    # It ends with two nulls.
    "util.concurrent.ConcurrentHashMap": lambda _, written: _mapping(written[:-2]),
    "util.Collections$EmptyMap": lambda *_: {},
    "util.Collections$SingletonMap": lambda fields, _: _mapping([fields["k"], fields["v"]]),
    _wrappers("Map SortedMap"): lambda fields, _: fields["m"],
    # What List.of, Set.of and Map.of become.
    "util.CollSer": (
        lambda fields, written: (_mapping if fields["tag"] & 0xFF == 3 else _objects)(written)
    ),
}
_JDK_TYPES = {f"java.{name}": each for names, each in _OPENERS.items() for name in names.split()}
