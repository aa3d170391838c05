"""Opening, salvaging and saving a Zarr store."""

from contextlib import AbstractContextManager
from functools import partial

from mds.base.errors import concerning
from mds.sources.base import Source
from mds.storage.io.leases import is_lease
from mds.storage.io.locations import Location
from mds.storage.layout.errors import UNREADABLE_MANIFEST, damaged
from mds.storage.read.context import ReadContext
from mds.storage.read.format import Salvage, SavedFormat, WriteOptions
from mds.storage.zarr.manifest import ROOT, plain_zarr
from mds.storage.zarr.publishing import staged
from mds.storage.zarr.store import ZarrStore, find_root, find_spare
from mds.storage.zarr.writer import write_arrays


class ZarrFormat(SavedFormat):
    name, suffix, marker = "zarr", ".zarr", ROOT

    def open(self, location: Location, context: ReadContext) -> list[ZarrStore] | None:
        if not (found := find_root(location)):
            return None
        store = ZarrStore(location, found, context)
        store.check_documents()
        return [store]

    def salvage(self, location: Location, context: ReadContext) -> Salvage | None:
        try:
            found = find_root(location) or find_spare(location)
            store = found and ZarrStore(location, found, context)
        except UNREADABLE_MANIFEST:
            if not (found := find_spare(location)):
                raise
            store = ZarrStore(location, found, context)
        return Salvage(store.schema, [(0, store)], store.length) if store else None

    def check_folder(self, folder: Location, entries: list[str], has_sets: bool) -> None:
        with concerning(folder.name):
            if {".zgroup", ".zarray"} & set(entries):
                raise plain_zarr()
            if not all(map(is_lease, entries)) and folder.base_name.lower().endswith(self.suffix):
                raise damaged(f"its {ROOT} is missing")

    def staged(
        self, source: Source, location: Location, options: WriteOptions
    ) -> AbstractContextManager[None]:
        return staged(location, partial(write_arrays, source, options), options.sync)
