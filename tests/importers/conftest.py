# These copy `pipeline.PART_BYTES` as they load. If a test that has patched it were the first to
# load them, they would keep its value for every later test.
import mds.importers.media.trees
import mds.importers.tokens  # noqa: F401
