"""A worked example: `read(path)` loads an `.mds` file whole, from model.md and binary.md alone."""

import json
import math
import re
import struct
from base64 import b64decode
from itertools import accumulate, islice, pairwise
from pathlib import Path

import ml_dtypes  # noqa: F401 - teaches NumPy the name "bfloat16"
import numpy as np
from msgspec import msgpack
from numcodecs import LZ4, Zstd
from xxhash import xxh3_64_intdigest as checksum

MAGIC = b"\x89MDS\r\n\x1a\n"
DTYPE = r"bool|u?int\d+|b?float\d\d|complex(64|128)|(datetime|timedelta)64(\[\w+\])?|[US][1-9]\d*"
STRINGS = {"text": lambda data: str(data, "utf-8"), "bytes": bytes}
FEATURES = {"text", "bytes", "ragged-masks", "itemless-parts"}


def check(ok, problem):
    if not ok:
        raise ValueError(problem)


def read(path):
    """Return the schema, with `examples`, `attrs`, `metadata` and each field's arrays filled in."""
    schema, parts = read_manifest(Path(path).read_bytes())
    check(set(schema["requires"]) <= FEATURES, "unknown required feature: upgrade")
    fields, attrs = schema["fields"], msgpack.decode(b64decode(schema["attrs"]))
    check(isinstance(attrs, dict) and is_plain(attrs), "attrs are not a plain map")
    check(len({f["name"] for f in fields}) == len(fields), "repeated name")
    check(re.fullmatch("(feature)*(label)*", "".join(f["role"] for f in fields)), "order of roles")
    check(all(len(layout["fields"]) == len(fields) for _, layout, _ in parts), "layout's fields")
    for i, field in enumerate(fields):  # In array order, as each takes the next runs of a part.
        check_field(field, schema["requires"])
        read_field(field, [(rows, layout["fields"][i], runs) for rows, layout, runs in parts])
    metadata = []
    for rows, layout, runs in parts:
        if layout["metadata"]:
            check(schema["metadata"], "metadata that the schema lacks")
            items, [offsets] = read_values(runs, rows, "uint8", shape=[], depth=1)
            metadata += [msgpack.decode(items[a:b]) for a, b in pairwise(offsets)]
        elif schema["metadata"]:
            metadata += [None] * rows
    check(all(map(is_plain, metadata)), "metadata is not plain")
    rows, metadata = sum(part[0] for part in parts), metadata if schema["metadata"] else None
    return schema | {"examples": rows, "attrs": attrs, "metadata": metadata}


def is_plain(value, room=64):
    if isinstance(value, dict):
        return all(isinstance(key, str) for key in value) and is_plain([*value.values()], room)
    if isinstance(value, list):
        return room > 0 and all(is_plain(child, room - 1) for child in value)
    return isinstance(value, None | int | float | str | bytes)


def read_manifest(data):
    """Walk back from the last commit. Return its schema, and every part as (rows, layout, runs)."""
    check(len(data) >= 64 and data[:8] == MAGIC, "not an .mds file")
    check(data[8:10] == b"\1\0", "unknown major version: upgrade")
    slots = struct.iter_unpack("<16sQ", data[16:64])
    slots = [struct.unpack("<2Q", s) for s, digest in slots if checksum(data[:16] + s) == digest]
    check(slots, "checksum of both slots")
    end, rows = max(slots) if max(slots)[0] else (len(data), None)  # An `end` of 0 is unpinned.
    schema, digest, parts = None, None, []
    while schema is None or end != 64:
        check(176 <= end <= len(data) and data[end - 8 : end] == MAGIC[::-1], "no trailer")
        trailer = struct.unpack_from("<13Q", data, end - 112)
        start, own_end, previous, own_rows, schema_at, schema_size, schema_sum = trailer[:7]
        layouts_size, n_parts, n_runs, n_blocks, tables_sum, own_digest = trailer[7:]
        check(checksum(data[end - 112 : end - 16]) == own_digest, "checksum of a trailer")
        check(own_end == end and digest in (None, own_digest), "chain of commits")
        check(rows in (None, own_rows) and own_rows <= 10**12, "rows of a trailer")
        shared, schema_end = schema_at < start, schema_at + schema_size
        check(schema_end <= start if shared else schema_end == end - 112, "place of the schema")
        sizes = [layouts_size, 16 * n_parts, 24 * n_runs, 17 * n_blocks]
        cuts = list(accumulate(sizes, initial=(end - 112 if shared else schema_at) - sum(sizes)))
        check(64 <= start <= cuts[0] and schema_at >= 64, "place of the tables")
        check(checksum(data[cuts[0] : cuts[-1]]) == tables_sum, "checksum of the tables")
        check(checksum(data[schema_at:schema_end]) == schema_sum or schema, "checksum of schema")
        schema = schema or json.loads(data[schema_at:schema_end])  # Only the last commit's counts.
        parts[:0] = added = list(read_parts(data, start, cuts))
        end, digest, rows = start, previous, own_rows - sum(part[0] for part in added)
    check(rows == 0, "rows of the parts")
    return schema, parts


def read_parts(data, at, cuts):
    """Yield the parts of the commit that starts at `at`, and whose four tables lie at `cuts`."""
    layouts = json.loads(data[cuts[0] : cuts[1]])
    tables = [data[a:b] for a, b in pairwise(cuts[1:])]
    parts, runs, blocks = map(struct.iter_unpack, ("<QII", "<3Q", "<QIIB"), tables)
    for rows, layout, n_runs in parts:
        arrays = []
        for offset, count, n_blocks in islice(runs, n_runs):
            check(offset == at + -at % 64, "gap or overlap between runs")
            at, found = offset, []
            for digest, stored, decoded, codec in islice(blocks, n_blocks):
                found.append((data[at : at + stored], digest, decoded, codec))
                at += stored
            check(len(found) == n_blocks, "too few block entries")
            arrays.append((count, found))
        check(rows and layout < len(layouts) and len(arrays) == n_runs, "rows, layout or runs")
        yield rows, layouts[layout], iter(arrays)
    check(at == cuts[0] and not [*runs, *blocks], "unclaimed bytes or entries")


def numpy_type(dtype):
    check(dtype in STRINGS or re.fullmatch(DTYPE, dtype), "unknown dtype")
    return np.dtype(object if dtype in STRINGS else dtype)


def read_array(runs, dtype, shape):
    """Decode the next run of a part."""
    [(count, blocks)] = islice(runs, 1)
    entry, joined = numpy_type(dtype).itemsize * math.prod(shape), []
    check(sum(block[2] for block in blocks) == count * entry, "blocks do not add up to the array")
    for stored, digest, size, codec in blocks:
        check(checksum(stored) == digest, "checksum of a block")
        check(codec <= 2, "unknown codec: upgrade")
        check(0 < size <= min(2**30, 32768 * len(stored)) and size % entry == 0, "size of a block")
        joined.append([bytes, Zstd().decode, LZ4().decode][codec](stored))
        check(len(joined[-1]) == size, "block decodes to another size")
    return np.frombuffer(b"".join(joined), np.dtype(dtype).newbyteorder("<")).reshape(count, *shape)


def read_values(runs, rows, dtype, shape, depth):
    """Decode the items and offsets of one field in one part."""
    if dtype in STRINGS:
        return read_strings(runs, rows, dtype, shape, depth)
    items = read_array(runs, dtype, shape)
    levels = [read_array(runs, "int64", []) for _ in range(depth)]
    counts = [len(level) - 1 for level in levels] + [len(items)]
    check(counts[0] == rows, "run has another count than its part")
    for level, end in zip(levels, counts[1:], strict=True):
        check(level[0] == 0 and level[-1] == end and all(level[:-1] <= level[1:]), "bad offsets")
    return items, levels


def read_strings(runs, rows, dtype, shape, depth):
    """Strings are ragged bytes, with one or two levels below the field's own."""
    data, levels = read_values(runs, rows, "uint8", [], depth + (2 if shape else 1))
    check(not shape or all(np.diff(levels[depth]) == math.prod(shape)), "strings in an item")
    strings = [STRINGS[dtype](data[a:b]) for a, b in pairwise(levels[-1])]
    return np.array(strings, object).reshape(len(levels[depth]) - 1, *shape), levels[:depth]


def check_field(field, requires):
    shape, depth, mask, time = field["shape"], field["depth"], field["mask"], field["time_axis"]
    dtype, classes = numpy_type(field["dtype"]), field["classes"]
    check(0 <= depth <= 16 and 1 + depth + len(shape) <= 32, "too many levels or axes")
    check(dtype.itemsize * math.prod(n or 1 for n in shape) <= 2**30, "item is too large")
    check(time is None or (depth == 0 and 1 <= time <= len(shape)), "no such time axis")
    check(classes is None or (dtype.kind in "iu" and len({*classes}) == len(classes)), "classes")
    check(field["dtype"] not in STRINGS or field["dtype"] in requires, "strings are not required")
    if mask:
        check(re.match("bool|u?int|b?float", mask["dtype"]), "type of the mask")
        check(mask.get("depth", 0) in ((0, 1) if depth else (0,)), "depth of the mask")
        check(depth == 0 or mask["shape"] == [], "ragged field's mask has axes")
        check(depth == 0 or "ragged-masks" in requires, "ragged masks are not required")


def read_field(field, parts):
    """Convert each part's arrays to a field of the schema, and put them in it, joined."""
    shape, depth, mask, time = field["shape"], field["depth"], field["mask"], field["time_axis"]
    dtype, classes, pad = numpy_type(field["dtype"]), field["classes"], field["pad_value"]
    if field["dtype"] in STRINGS:
        fill = np.array(STRINGS[field["dtype"]](b64decode(pad or "")), object)
    else:
        default = bytes(dtype.itemsize) if classes is None else b"\xff" * dtype.itemsize  # 0 or -1
        [fill] = np.frombuffer(default if pad is None else b64decode(pad), dtype)
    for key in ["shape", "dtype"] if dtype.kind in "US" else ["shape"]:
        check(not parts or any(p[1][key] == field[key] for p in parts), f"no part has the {key}")
    aligned = mask and align(mask["shape"], shape, time)
    values, offsets = [np.empty((0, *shape), dtype)], [[0] for _ in range(depth)]
    masks = mask and [np.empty((0, *mask["shape"]), numpy_type(mask["dtype"]))]
    for rows, stored, runs in parts:
        items, levels = read_values(runs, rows, stored["dtype"], stored["shape"], depth)
        for joined, level in zip(offsets, levels, strict=True):
            joined += (level[1:] + joined[-1]).tolist()  # Each part counts from 0.
        if len(items):  # An itemless part may have any type and shape.
            values.append(widen(items, stored["dtype"], field["dtype"]))
            for axis, (own, size) in enumerate(zip(stored["shape"], shape, strict=True), 1):
                if own != size:
                    check(own < size and axis == time, "shape")
                    check(mask and aligned[axis - 1] == size, "padding that no mask marks")
                    check(pad or classes is None or dtype.kind == "i", "unsigned pad of -1")
                    values[-1] = extend(values[-1], shape, fill)
        check(mask or not stored["mask"], "mask that the schema lacks")
        if mask:
            flags = read_mask(runs, rows, stored, field, levels)
            if depth == 0:
                unpadded = np.where(np.equal(stored["shape"], shape), aligned, stored["shape"])
                flags = extend(np.broadcast_to(flags, (rows, *unpadded)), aligned, 0)
            masks.append(flags.reshape(len(flags), *mask["shape"]))
    field["values"], field["mask"] = np.concatenate(values), mask and np.concatenate(masks)
    field["offsets"] = offsets
    field["mask_offsets"] = offsets[0] if mask and mask.get("depth") else None


def read_mask(runs, rows, stored, field, levels):
    """Return a part's mask, or ones: aligned if it is dense, else in the schema's form."""
    own, dtype = stored["mask"], field["mask"]["dtype"]
    per_step, shape = field["mask"].get("depth", 0), [] if levels else stored["shape"]
    flags, steps = np.ones((rows, *align([], shape, None)), dtype), []
    if own:
        check(own.get("depth", 0) in (0, per_step), "mask is deeper than the schema's")
        check(not levels or own["shape"] == [], "ragged field's mask has axes")
        flags, steps = read_values(runs, rows, own["dtype"], own["shape"], own.get("depth", 0))
        check(not steps or np.array_equal(steps[0], levels[0]), "mask has other lengths")
        any_type = own["dtype"] == "bool" or (len(levels) == 1 and len(flags) == 0)  # Itemless.
        flags = flags.astype(dtype) if any_type else widen(flags, own["dtype"], dtype)
        flags = flags.reshape(len(flags), *align(own["shape"], shape, field["time_axis"]))
    return np.repeat(flags, np.diff(levels[0])) if per_step and not steps else flags


def align(mask, shape, time):
    """Give a mask's shape one size for each axis of its field."""
    if len(mask) == len(shape) and all(m in (1, n) for m, n in zip(mask, shape, strict=True)):
        return mask
    check(mask in ([], [1]) or (time and mask == [shape[time - 1]]), "mask does not fit")
    return [mask[0] if mask and axis == time else 1 for axis in range(1, len(shape) + 1)]


def widen(array, own, dtype):
    old, new = array.dtype, numpy_type(dtype)
    same_family = old.kind.replace("V", "f") == new.kind.replace("V", "f")  # "V" is bfloat16's.
    to_strings = (old.kind, dtype) in [("U", "text"), ("S", "bytes")]
    check(own == dtype or to_strings or (same_family and old.itemsize < new.itemsize), "cast")
    if old.kind == "U" and dtype == "text":
        array.tobytes().decode("utf-32-le")  # `U` may be invalid, but `text` may not.
    return array.astype(new)


def extend(array, shape, fill):
    padded = np.full((len(array), *shape), fill, array.dtype)
    padded[tuple(map(slice, array.shape))] = array
    return padded
