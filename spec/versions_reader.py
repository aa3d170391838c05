"""A worked example: `read` loads a version or a view whole, from versions.md and shards.md."""

import json
import re
import struct
import zlib
from base64 import b64decode
from bisect import bisect_right
from itertools import accumulate
from pathlib import Path
from tempfile import TemporaryDirectory

import msgspec
import numpy as np

from spec import reader
from spec.reader import align, check, checksum, extend, numpy_type, widen

COPY, NUMBERED = "mds-shards.json", "mds-versions/{:08}.json"
SHARD = r"mds-shards-[0-9a-f]{16}/([0-9]{5}|[1-9][0-9]{5,})\.mds"
SOURCES = {"values": ["values"], "mask": ["mask", "values"], "metadata": ["metadata"]}
NO_OPTIONS = {"depth": 0, "time_axis": None, "pad_value": None, "classes": None}


def read(path, version=None):
    """Return a version, by default the newest, or a view, as `reader.read` returns a file."""
    path = Path(path)
    if not path.is_dir():
        row_map, parts = reader.read_manifest(contents(path))
        check(set(row_map["requires"]) <= {"view"}, "unknown required feature: upgrade")
        check(row_map["requires"] and not parts and version is None, "not a view, or a version")
        for name, *_ in row_map["files"]:
            names = {*re.sub(r"^(\.\./)*", "", name).split("/")}
            check(not names & {"", ".", ".."} and not re.search(r"\\|\0|::", name), "bad path")
        return read_row_map(row_map, path.parent)
    copy, numbers = find_versions(path, whole=True)
    number = numbers.stop - 1 if version is None else version
    check(number in numbers or version is None, "no such version is kept")
    if copy and "head" not in copy:
        return read_plain(copy["set"], path)
    if not copy or copy["head"]["number"] != number:
        copy = read_manifest(path, number, whole=True)
    check(all(re.fullmatch(SHARD, file[0]) for file in copy["set"]["files"]), "foreign path")
    return read_row_map(copy["set"], path)


def versions(folder):
    """Return the heads of the kept versions. A plain shard set has only a number."""
    copy, numbers = find_versions(Path(folder), whole=False)
    if copy and "head" not in copy:
        return [{"number": 1, "oldest": 1}]
    heads = {copy["head"]["number"]: copy} if copy else {}
    return [(heads.get(n) or read_manifest(Path(folder), n, whole=False))["head"] for n in numbers]


def contents(path):
    check(path.is_file(), f"{path.name} is missing, or is a Zarr store, which is unsupported")
    return path.read_bytes()


def find_versions(folder, whole):
    """Return `mds-shards.json`, or None if it is damaged, and the numbers of the kept versions."""
    check((folder / COPY).is_file(), "without a manifest there is no shard set")
    listed = [int(path.stem) for path in folder.glob("mds-versions/" + "[0-9]" * 8 + ".json")]
    try:
        copy = read_manifest(folder, None, whole)
    except ValueError as error:
        if str(error).endswith("upgrade") or not listed:
            raise
        return None, range(min(listed), max(listed) + 1)
    if "head" not in copy:
        return copy, range(1, 2)
    newest = max([copy["head"]["number"], *listed])
    last = copy if newest == copy["head"]["number"] else read_manifest(folder, newest, whole=False)
    return copy, range(last["head"]["oldest"], newest + 1)


def read_manifest(folder, number, whole):
    """Check and return a numbered manifest or `mds-shards.json`, whole or as its first line."""
    path = folder / (COPY if number is None else NUMBERED.format(number))
    check(path.is_file(), f"{path.name} is missing")
    with path.open("rb") as file:
        line = file.readline()
        whole = whole or b'"head_checksum"' not in line  # A plain manifest has no such line.
        text = line + file.read() if whole else line.rstrip().removesuffix(b",") + b"}"
    manifest, raw = json.loads(text), msgspec.json.decode(text, type=dict[str, msgspec.Raw])
    check("mds_shards" in manifest and (not whole or "set" in manifest), "not a manifest")
    check(manifest["mds_shards"][0] <= 1, "unknown major version: upgrade")
    for key, name in [("set", "checksum"), ("head", "head_checksum")]:
        check(key not in raw or f"{checksum(raw[key]):016x}" == manifest.get(name), f"bad {name}")
    requires = set(manifest["set"]["requires"]) if whole else {"history"}
    check(requires <= {"history", *reader.FEATURES}, "unknown required feature: upgrade")
    if "history" not in requires and number is None:
        return {"set": manifest["set"]}
    check("history" in requires and (head := manifest.get("head")), "not a version's manifest")
    check(number in (None, head["number"]), "head has another number")
    check(1 <= head["oldest"] <= max(head["number"], 1), "oldest is not from 1 to number")
    check(not whole or head["examples"] == manifest["set"]["examples"], "head has other examples")
    return manifest


def read_file(path, rows, digest, *_, earlier=False):
    """Check a file's rows and digest, and read it. A view may name an `earlier` commit."""
    data = contents(path)
    check(len(data) >= 176, "not an .mds file")
    slots = struct.iter_unpack("<16sQ", data[16:64])
    ends = [struct.unpack("<2Q", s)[0] for s, own in slots if checksum(data[:16] + s) == own]
    end = max(ends, default=0) or len(data)
    while True:
        check(176 <= end <= len(data), "no commit has the digest: the file has changed")
        start, _, _, own_rows, *_, own_digest = struct.unpack_from("<13Q", data, end - 112)
        if f"{own_digest:016x}" == digest:
            break
        end = start if earlier and start < end else 0
    check(own_rows == rows, "other rows: the file has changed")
    slot = struct.pack("<2Q", end, rows)
    slot += struct.pack("<Q", checksum(data[:16] + slot))
    with TemporaryDirectory() as folder:  # A copy whose slots name that commit as the last.
        (copy := Path(folder, "copy.mds")).write_bytes(data[:16] + 2 * slot + data[64:])
        schema = reader.read_manifest(copy.read_bytes())[0]
        check("view" not in schema["requires"], "a file is never a view")
        return reader.read(copy) | {"schema": schema}


def read_plain(plain, folder):
    """Read shards of one schema. The spec does not say how to merge those that differ."""
    files, shards = [], plain["shards"]
    check(shards and len({shard[0] for shard in shards}) == len(shards), "numbers of the shards")
    for number, rows, digest, *more in shards:
        check(re.fullmatch(SHARD, name := f"{plain['subfolder']}/{number:05}.mds"), "foreign path")
        files.append(read_file(folder / name, rows, digest))
        position = more[0] if more else 0
        check(position >= 0 and files[-1]["schema"] in plain["schemas"][position:][:1], "schema")
    schema, *others = [file["schema"] for file in files if file["examples"]] or [files[0]["schema"]]
    check(all(other == schema for other in others), "shards of several schemas are unsupported")
    rows = [(file, row) for file in files for row in range(file["examples"])]
    return read_set(schema, len(rows), lambda *column: [(*row, *column) for row in rows])


def read_row_map(row_map, folder):
    schema, examples, chosen = row_map["schema"], row_map["examples"], {}
    check(set(schema["requires"]) <= reader.FEATURES, "unknown required feature: upgrade")
    earlier = "view" in row_map["requires"]
    files = [read_file(folder / path, *more, earlier=earlier) for path, *more in row_map["files"]]
    known = [[kind, field["name"]] for field in schema["fields"] for kind in ("values", "mask")]
    for group in row_map["groups"]:
        rows = list(read_rows(group, files, examples))
        for i, (kind, name) in enumerate(group["columns"]):
            check([kind, name] in [*known, ["metadata", ""]], "column of no field")
            check((kind, name) not in chosen, "column is in two groups")
            check(all(x["columns"][i][0] in SOURCES[kind] for x in group["inputs"]), "wrong kind")
            chosen[kind, name] = [(file, row, *columns[i]) for file, row, columns in rows]
    return read_set(schema, examples, lambda *column: chosen.get(column))


def read_rows(group, files, examples):
    """Yield for each row of the set its file (None if blank), its row there, and the columns."""
    pieces, ranges, stream = [], group["ranges"], zlib.decompressobj()
    for each in group["inputs"]:
        check(len(each["columns"]) == len(group["columns"]), "input has other columns")
        check(all(0 <= i < len(files) for i in each["files"]), "file is not listed")
        pieces += [(file, each["columns"]) for file in [files[i] for i in each["files"]] or [None]]
    starts = list(accumulate((file["examples"] if file else 1 for file, _ in pieces), initial=0))
    check(0 <= 16 * ranges <= 2**30, "too many ranges")
    try:
        data = stream.decompress(b64decode(group["rows"], validate=True), 16 * ranges + 1)
    except zlib.error as error:
        raise ValueError("rows are not a zlib stream") from error
    check(len(data) == 16 * ranges and stream.eof and not stream.unused_data, "number of ranges")
    (gaps, counts), end = np.frombuffer(data, "<i8").reshape(2, ranges).tolist(), 0
    check(sum(counts) == examples < 2**48, "counts do not add up to examples")
    for gap, count in zip(gaps, counts, strict=True):
        start, end = end + gap, end + gap + count
        check(0 <= start < end <= starts[-1], "range is empty, or outside the inputs")
        for row in range(start, end):
            i = bisect_right(starts, row) - 1
            yield pieces[i][0], row - starts[i], pieces[i][1]


def read_set(schema, examples, lookup):
    """Fill in a schema. `lookup` gives each row of a column as (file, row, kind, name)."""

    def column(*key):
        check((rows := lookup(*key)) is not None, "column is in no group")
        return rows

    fields, metadata = [], None
    attrs = msgspec.msgpack.decode(b64decode(schema["attrs"]))
    check(isinstance(attrs, dict) and reader.is_plain(attrs), "attrs are not a plain map")
    for field in schema["fields"]:
        reader.check_field(field, schema["requires"])
        rows = [read_values(field, *row) for row in column("values", field["name"])]
        values, offsets = join(field, rows)
        mask, steps = None, []
        if field["mask"]:
            own = NO_OPTIONS | field["mask"]
            rows = [
                read_mask(field, *row) if row[0] and row[2] == "mask" else read_values(own, *row)
                for row in column("mask", field["name"])
            ]
            mask, steps = join(own, rows)
            check(steps in ([], offsets[:1]), "mask has other lengths")
        arrays = {"values": values, "offsets": offsets, "mask": mask}
        fields.append(field | arrays | {"mask_offsets": steps[0] if steps else None})
    if schema["metadata"]:
        rows = column("metadata", "")
        metadata = [f["metadata"][row] if f and f["metadata"] else None for f, row, *_ in rows]
    return schema | {"fields": fields, "examples": examples, "attrs": attrs, "metadata": metadata}


def join(field, rows):
    """Join rows, each of which is its items and the lengths of its lists at each level."""
    empty = np.empty((0, *field["shape"]), numpy_type(field["dtype"]))
    levels = [[n for _, lengths in rows for n in lengths[i]] for i in range(field["depth"])]
    offsets = [list(accumulate(level, initial=0)) for level in levels]
    return np.concatenate([empty, *(items for items, _ in rows)]), offsets


def find_field(field, file, name):
    """Return the file's field, and its shape: the set's, but maybe shorter along the time axis."""
    own = next((each for each in file["fields"] if each["name"] == name), None)
    check(own, "the file lacks the field")
    check(own["depth"] == field["depth"], "another depth")
    check(own["time_axis"] in (None, field["time_axis"]), "another time axis")
    if not own["depth"]:
        check(len(own["shape"]) == len(field["shape"]), "another shape")
        for axis, (size, full) in enumerate(zip(own["shape"], field["shape"], strict=True), 1):
            check(size == full or (size < full and axis == field["time_axis"]), "another shape")
    return own


def pad_value(field):
    dtype, pad, classes = numpy_type(field["dtype"]), field["pad_value"], field["classes"]
    if field["dtype"] in reader.STRINGS:
        return np.array(reader.STRINGS[field["dtype"]](b64decode(pad or "")), object)
    check(pad or classes is None or dtype.kind == "i", "unsigned pad of -1")
    default = (b"\0" if classes is None else b"\xff") * dtype.itemsize
    return np.frombuffer(b64decode(pad) if pad else default, dtype)[0]


def read_values(field, file, row, _kind, name):
    """Convert one row of a file's values to the set's field."""
    shape, depth = field["shape"], field["depth"]
    items = np.empty((0 if depth else 1, *shape), numpy_type(field["dtype"]))
    if not file:  # The blank row.
        items[...] = items if depth else pad_value(field)
        return items, [[0], *[[]] * depth][:depth]
    own, start, end, lengths = find_field(field, file, name), row, row + 1, []
    for level in own["offsets"]:
        lengths.append(np.diff(level[start : end + 1]).tolist())
        start, end = level[start], level[end]
    if start == end:  # An itemless row may have any type and shape.
        return items, lengths
    check(not depth or own["shape"] == shape, "another shape")
    check((own["classes"] is None) == (field["classes"] is None), "only one has classes")
    items = widen(stored := own["values"][start:end], own["dtype"], field["dtype"])
    for code in np.unique(stored).tolist() if own["classes"] else []:  # Classes go by name.
        if 0 <= code < len(own["classes"]):
            check(own["classes"][code] in field["classes"], "the set lacks a chosen row's class")
            items[stored == code] = field["classes"].index(own["classes"][code])
    return items if own["shape"] == shape else extend(items, shape, pad_value(field)), lengths


def read_mask(field, file, row, _kind, name):
    """Convert one row of a file's mask, or ones, to the mask of the set's field."""
    own, mask, time = find_field(field, file, name), field["mask"], field["time_axis"]
    steps = own["mask_offsets"]
    check(not steps or mask.get("depth"), "mask is deeper than the set's")
    start, end = steps[row : row + 2] if steps else (row, row + 1)
    flags = np.ones(1, bool) if own["mask"] is None else own["mask"][start:end]
    if flags.dtype == bool or start == end:
        flags = flags.astype(numpy_type(mask["dtype"]))
    flags = widen(flags, flags.dtype.name, mask["dtype"])
    if mask.get("depth"):
        length = own["offsets"][0][row + 1] - own["offsets"][0][row]
        return np.broadcast_to(flags, length), [[length]]
    if not field["depth"]:
        aligned = align(mask["shape"], field["shape"], time)
        unpadded = np.where(np.equal(own["shape"], field["shape"]), aligned, own["shape"])
        flags = flags.reshape(1, *align(list(flags.shape[1:]), own["shape"], time))
        flags = extend(np.broadcast_to(flags, (1, *unpadded)), aligned, 0)
    return flags.reshape(1, *mask["shape"]), []
