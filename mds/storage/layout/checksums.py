"""The checksum of every format, and how manifests spell one."""

from xxhash import xxh3_64_intdigest

checksum = xxh3_64_intdigest


def to_hex(digest: int) -> str:
    return f"{digest:016x}"


def hex_checksum(data: bytes) -> str:
    return to_hex(checksum(data))
