"""The checksum that all formats use, and its form in JSON manifests."""

from collections.abc import Iterable

from xxhash import xxh3_64, xxh3_64_intdigest

from mds.storage.io.syscalls import Buffer

checksum = xxh3_64_intdigest


def checksum_of_pieces(pieces: Iterable[Buffer]) -> int:
    """The checksum of the pieces end to end, without copying them."""
    state = xxh3_64()
    for piece in pieces:
        state.update(piece)
    return state.intdigest()


def to_hex(digest: int) -> str:
    return f"{digest:016x}"


def hex_checksum(data: bytes) -> str:
    return to_hex(checksum(data))
