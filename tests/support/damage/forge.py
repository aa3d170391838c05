"""Files that break a rule and still pass their checksums, as a faulty writer would make them."""

import io
import json
import struct
from contextlib import suppress

import numpy as np
from xxhash import xxh3_64_intdigest as checksum

from mds.storage.binary.records import BLOCK, PART, RUN, TRAILER_SIZE, Trailer


def saved(dataset, **options):
    stream = io.BytesIO()
    dataset.save(stream, **options)
    return stream.getvalue()


def _trailer(file, end):
    return Trailer._make(struct.unpack_from("<12Q", file, end - TRAILER_SIZE))


def _tables(file, trailer):
    """Where the tables start, and views of the parts, runs and blocks."""
    start = trailer.tables_end - sum(trailer.table_sizes)
    offset, views = start + trailer.layouts_size, []
    for dtype, count in ((PART, trailer.parts), (RUN, trailer.runs), (BLOCK, trailer.blocks)):
        views.append(np.frombuffer(file, dtype, count, offset))
        offset += views[-1].nbytes
    return start, *views


def reseal(data):
    """Make every checksum right for whatever the bytes now are, as far as they can be followed."""
    file, ends = bytearray(data), [len(data)]
    while ends[-1] >= 64 + TRAILER_SIZE and (start := _trailer(file, ends[-1]).start) < ends[-1]:
        ends.append(start)
    previous = 0
    for end in sorted(end for end in ends if end >= 64 + TRAILER_SIZE):
        trailer = _trailer(file, end)
        with suppress(ValueError, OverflowError):
            start, _, runs, blocks = _tables(file, trailer)
            number = 0
            for offset, _, count in runs.tolist():
                for block in blocks[number : number + count]:
                    block["checksum"] = checksum(file[offset : offset + int(block["stored"])])
                    offset += int(block["stored"])
                number += count
            trailer = trailer._replace(tables_checksum=checksum(file[start : trailer.tables_end]))
        schema = file[trailer.schema_offset : trailer.schema_offset + trailer.schema_size]
        trailer = trailer._replace(schema_checksum=checksum(schema), previous_digest=previous)
        file[end - TRAILER_SIZE : end - 8] = trailer.encode()[:-8]
        previous = trailer.digest
    for slot in (16, 40) if len(file) >= 64 else ():
        struct.pack_into("<Q", file, slot + 16, checksum(file[:16] + file[slot : slot + 16]))
    return bytes(file)


class EditableFile:
    """A file with its last commit taken apart. Change anything, then `build` it."""

    def __init__(self, data):
        self.trailer = trailer = _trailer(data, len(data))
        start, self.parts, self.runs, self.blocks = _tables(bytearray(data), trailer)
        self.head = bytearray(data[:start])
        self.layouts = json.loads(data[start : start + trailer.layouts_size])
        self.schema = json.loads(data[trailer.schema_offset :][: trailer.schema_size])

    def build(self, **overrides):
        layouts = json.dumps(self.layouts).encode()
        schema = self.schema if isinstance(self.schema, bytes) else json.dumps(self.schema).encode()
        tables = b"".join(table.tobytes() for table in (self.parts, self.runs, self.blocks))
        body = self.head + layouts + tables
        trailer = self.trailer._replace(
            end=len(body) + len(schema) + TRAILER_SIZE,
            schema_offset=len(body),
            schema_size=len(schema),
            layouts_size=len(layouts),
            parts=len(self.parts),
            runs=len(self.runs),
            blocks=len(self.blocks),
        )._replace(**overrides)
        body[16:64] = bytes(48)  # Unpinned, since the size may have changed.
        return reseal(body + schema + trailer.encode())

    def set_field(self, number, **changes):
        """Change a field in the schema and in every layout."""
        self.schema["fields"][number].update(changes)
        for layout in self.layouts:
            layout["fields"][number].update(changes)

    def run_data(self, number, dtype):
        offset, count, _ = self.runs[number].tolist()
        return np.frombuffer(self.head, dtype, count, offset)
