"""A folder of images or recordings, or a zip or a tar of one."""

import errno
import re
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterator
from contextlib import closing
from typing import Literal, Unpack

from mds.base.arguments import Names, listed
from mds.base.errors import SchemaError
from mds.base.progress import Progress
from mds.core.display import printable
from mds.dataset.sets import LazyDataSet, MultiDataSet
from mds.importers.media.examples import (
    Example,
    Failures,
    Fields,
    advising_metadata,
    parts_of,
    rows_of,
)
from mds.importers.media.kinds import Kind, kind_of
from mds.importers.media.trees import Folder, Member, Tree, open_tree
from mds.importers.pipeline import Import, Parts, reader
from mds.storage.io.locations import Location
from mds.storage.io.targets import PathLike, Target
from mds.storage.layout.limits import Limits
from mds.storage.save import SaveOptions

_SPLIT = re.compile(r"(?i)train(ing)?|val(id(ation)?)?|dev|test(ing)?|eval")


@reader
def read_folder(
    folder: Target,
    *,
    labels: Literal["folder"] | None = None,
    skip_broken: bool = False,
    metadata: Names = (),
    out: PathLike | None = None,
    limits: Limits | None = None,
    progress: Progress | None = None,
    **saving: Unpack[SaveOptions],
) -> MultiDataSet | LazyDataSet:
    """An example for each image or audio file, at any depth, in the order of their paths.

    It has the file's bytes, its sizes and its `path`, and what a `.txt`, `.cls`, `.json` or `.npy`
    file of the same stem holds.

    Args:
        folder: A folder, or a zip or a tar of one.
        labels: `"folder"` makes the top subfolders, sorted, the classes of `label`.
        skip_broken: Leave out an example with a file that cannot be read, with a warning.
        metadata: Those of `json`, `npy` and the other fields that go into each example's metadata.
        out: Stream to this path or URL, with the options of `save`, and return it opened.
        progress: Called with the examples that are read, and the examples in all.
    """
    job = Import(out, saving, progress, limits)
    root = job.locate(folder)
    # Only images and audio are read from a folder, so the output may lie in it.
    if not root.is_folder() or (job.output and root.is_within(job.output)):
        job.input(root)
    fields = Fields("path", listed(metadata), has_labels=bool(labels))
    return job.run(
        advising_metadata(_parts(job, root, fields, bool(labels), Failures(skip_broken)))
    )


def _parts(
    job: Import, root: Location, fields: Fields, by_folder: bool, failures: Failures
) -> Parts:
    with open_tree(root, job) as tree:
        # As in unpacking, a path that an archive has again replaces the earlier one.
        by_path = {member.path: member for member in tree.members()}
        members = [by_path[path] for path in sorted(by_path)]
        examples = _examples(members, reads_labels=not by_folder)
        if not examples:
            raise FileNotFoundError(errno.ENOENT, "No image or audio file in it", root.name)
        _note_folder_links(members, examples, failures)
        if by_folder:
            prefix = "" if isinstance(tree, Folder) else _wrapper(members, examples)
            codes = {name: code for code, name in enumerate(_classes(root, members, prefix))}
            job.set_classes(Kind.LABEL.value, codes)
            examples = list(_labelled(examples, codes, prefix, failures))
        _note_types(tree, examples, fields)
        job.meter.total = len(examples)
        yield from parts_of(rows_of(tree, examples, fields, failures, job.meter), fields)
    failures.report(root.name)


def _examples(members: list[Member], reads_labels: bool) -> list[Example]:
    media, sidecars = [], defaultdict[str, list[tuple[str, Member]]](list)
    for member in members:
        stem, dot, suffix = member.path.rpartition(".")
        kind = kind_of(suffix := suffix.lower()) if dot else Kind.OTHER
        if kind.is_media:
            media.append((stem, (suffix, member)))
        elif kind is not Kind.OTHER and (reads_labels or kind is not Kind.LABEL):
            sidecars[stem].append((suffix, member))
    return [Example(file[1].path, (file, *sidecars.get(stem, ()))) for stem, file in media]


def _note_folder_links(members: list[Member], examples: list[Example], failures: Failures) -> None:
    """Those of an archive are not followed, so the examples behind them would be lost."""
    for member in (member for member in members if member.link):
        folder = f"{member.link}/"
        at = bisect_left(examples, folder, key=lambda example: example.name)
        has_examples = at < len(examples) and examples[at].name.startswith(folder)
        if has_examples and not member.path.startswith(folder):
            failures.add(member.path, f"it is a link to the folder {folder}, so unpack the archive")


def _wrapper(members: list[Member], examples: list[Example]) -> str:
    """The one folder that an archive holds all its classes in, if it has one."""
    tops = {member.path.partition("/")[0] for member in members if "/" in member.path}
    is_wrapped = len(tops) == 1 and any(each.name.count("/") > 1 for each in examples)
    return f"{tops.pop()}/" if is_wrapped else ""


def _classes(root: Location, members: list[Member], prefix: str) -> list[str]:
    """An empty folder is a class too, so that the parts of a split agree on their codes."""
    paths = [member.path.removeprefix(prefix).split("/") for member in members]
    tops = {names[0] for names in paths if len(names) > 1}
    # A store, such as the output of an earlier import, would move the codes after it.
    stores = {name for name in tops if name.lower().endswith(".zarr")}
    stores -= {names[0] for names in paths if stores and kind_of(names[-1].lower()).is_media}
    classes = sorted(tops - stores)
    if _are_splits(classes) and any(len(names) > 2 for names in paths):
        first = prefix + classes[0]
        inner = root.child(first).name if root.is_folder() else None
        raise SchemaError(
            f"the top subfolders of {root.name} are the splits {', '.join(classes)}, not classes",
            (
                f"read each on its own, as in {printable(inner)}"
                if inner
                else "unpack it, and read each on its own"
            )
            + ", and give them one set of codes with test.conform(train)",
        )
    return classes


def _are_splits(names: list[str]) -> bool:
    """As `train` is, or `seg_train` beside `seg_test`. But `steam_train` may be a class."""
    rests = [_SPLIT.sub("", name) for name in names if _SPLIT.search(name)]
    return bool(names) and (all(map(_SPLIT.fullmatch, names)) or len(set(rests)) < len(rests))


def _labelled(
    examples: list[Example], codes: dict[str, int], prefix: str, failures: Failures
) -> Iterator[Example]:
    for example in examples:
        folder, slash, _ = example.name.removeprefix(prefix).partition("/")
        if slash:
            yield example._replace(label=codes[folder])
        else:
            failures.add(example.name, "it lies in no subfolder, and so has no class")


def _note_types(tree: Tree, examples: list[Example], fields: Fields) -> None:
    fields.note_examples(examples)
    files = ((kind_of(suffix), member) for each in examples for suffix, member in each.files)
    typed = [(kind, member) for kind, member in files if kind.has_own_type]
    with closing(tree.read([member for _, member in typed])) as contents:
        for (kind, member), content in zip(typed, contents, strict=True):
            fields.note_file(member.path, kind, content)
    fields.finish()
