"""Read another format into an .mds file or a Zarr store."""

from collections.abc import Callable, Sequence
from enum import StrEnum
from functools import partial
from typing import Annotated, Any

from typer import Argument, Option

from mds.cli import terminal
from mds.cli.options import DropAttr, TimeAxes, pairs, to_time_axis
from mds.cli.outputs import SetOutput
from mds.dataset.sets import DataSet

File = Annotated[str, Argument(metavar="FILE", help="The file to read.")]
Files = Annotated[list[str], Argument(metavar="FILE...", help="Files, folders or patterns.")]
Normalize = Annotated[bool, Option("--normalize", help="Turn uint8 images into float32 in 0..1.")]
KeyLabels = Annotated[
    str | None,
    Option(
        metavar="FILE|filename",
        help="A file of `key class` lines, or `filename` if each file holds one class.",
    ),
]


def _columns(meaning: str) -> Any:
    return Option(metavar="COLUMN", help=f"{meaning} Repeatable.")


def _of_csv(metavar: str, meaning: str) -> Any:
    return Option(metavar=metavar, help=f"CSV: {meaning}")


Strict = Annotated[bool, Option(help="Refuse a file that seems to have a header or other columns.")]


SkipBroken = Annotated[
    bool, Option("--skip-broken", help="Leave out examples whose files cannot be read.")
]
SidecarMetadata = Annotated[list[str] | None, _columns("One for the metadata, such as json.")]


class FolderLabels(StrEnum):
    folder = "folder"


class Split(StrEnum):
    train = "train"
    test = "test"


def _import(read: Callable[..., DataSet], inputs: Sequence[str | None], out: SetOutput) -> None:
    """`read` is a reader with its own arguments, but none of those that all readers share."""
    out.require_outside(inputs)
    # A reader opens its output again, which a pipe does not allow.
    saving = {} if out.is_stream else {"out": out.output, **out.options()}
    with out.clearing_up(), terminal.progress("reading") as progress:
        dataset = read(progress=progress, storage_options=out.storage_options, **saving)
    if out.is_stream:
        out.save(dataset)
    out.tell_written(len(dataset))


def mnist(
    folder: Annotated[str, Argument(metavar="FOLDER", help="The folder with MNIST's files.")],
    out: SetOutput,
    split: Annotated[Split, Option(help="Which pair of files.")] = Split.train,
    normalize: Normalize = False,
) -> None:
    """Read MNIST, or a set whose files are named like it.

    Example:
      mds import mnist downloads/mnist --split test -o test.mds
    """
    from mds.importers.idx import read_mnist

    _import(partial(read_mnist, folder, split.value, normalize=normalize), [folder], out)


def idx(
    images: Annotated[str, Argument(metavar="IMAGES", help="An IDX file: plain, gzip or xz.")],
    out: SetOutput,
    labels: Annotated[str | None, Option(metavar="FILE", help="An IDX file of labels.")] = None,
    normalize: Normalize = False,
) -> None:
    """Read IDX files.

    Example:
      mds import idx images-idx3-ubyte.gz --labels labels-idx1-ubyte.gz -o digits.mds
    """
    from mds.importers.idx import read_idx

    _import(partial(read_idx, images, labels, normalize=normalize), [images, labels], out)


def sequences(
    path: File,
    out: SetOutput,
    vocabulary: Annotated[
        str | None, Option(metavar="FILE", help="A word a line. By default, the words of the data.")
    ] = None,
    nested: Annotated[bool, Option("--nested", help="Blank lines end an example.")] = False,
    unknown: Annotated[
        str, Option(metavar="error|drop|WORD", help="What becomes of a word that is not listed.")
    ] = "error",
    strict: Strict = True,
) -> None:
    """Read lines of `label<TAB>words`.

    Example:
      mds import sequences reviews.tsv --vocabulary words.txt -o reviews.mds
    """
    from mds.importers.sequences import read_sequences

    _import(
        partial(read_sequences, path, vocabulary, nested=nested, unknown=unknown, strict=strict),
        [path, vocabulary],
        out,
    )


def vectors(paths: Files, out: SetOutput, labels: KeyLabels = None, strict: Strict = True) -> None:
    """Read lines of `key v1 v2 ...`, such as i-vectors.

    Example:
      mds import vectors 'ivectors/*.txt' --labels filename -o ivectors.mds
    """
    from mds.importers.vectors import read_vectors

    _import(partial(read_vectors, paths, labels=labels, strict=strict), [*paths, labels], out)


def kaldi(paths: Files, out: SetOutput, labels: KeyLabels = None, strict: Strict = True) -> None:
    """Read Kaldi's ark and scp files.

    Example:
      mds import kaldi feats.ark --labels utt2spk -o feats.mds
    """
    from mds.importers.kaldi import read_kaldi

    _import(partial(read_kaldi, paths, labels=labels, strict=strict), [*paths, labels], out)


def arrays(
    path: File,
    out: SetOutput,
    feature: Annotated[
        list[str], Option(metavar="[FIELD=]ARRAY", help="An array to read. Repeatable.")
    ],
    label: Annotated[
        list[str] | None, Option(metavar="[FIELD=]ARRAY", help="Likewise, as a label.")
    ] = None,
    mask: Annotated[
        list[str] | None, Option(metavar="FIELD=ARRAY", help="The mask of a field. Repeatable.")
    ] = None,
    time_axis: TimeAxes = None,
    raw: Annotated[bool, Option("--raw", help="Apply none of the file's conventions.")] = False,
) -> None:
    """Read named arrays of an npz, HDF5 or plain Zarr store.

    Example:
      mds import arrays data.npz --feature image=x --label y -o data.mds
    """
    from mds.importers.arrays import read_arrays

    def by_field(given: list[str] | None, option: str) -> dict[str, str]:
        return pairs((each if "=" in each else f"{each}={each}" for each in given or ()), option)

    _import(
        partial(
            read_arrays,
            path,
            features=by_field(feature, "--feature"),
            labels=by_field(label, "--label"),
            masks=pairs(mask, "--mask"),
            time_axis=to_time_axis(time_axis),
            raw=raw,
        ),
        [path],
        out,
    )


def nd4j(
    path: File,
    out: SetOutput,
    time_axis: TimeAxes = None,
    only: Annotated[
        list[str] | None,
        Option(metavar="PART", help="Read just this part, such as features_0. Repeatable."),
    ] = None,
) -> None:
    """Read what ND4J saved: a MultiDataSet, a DataSet or an array.

    Series of rank 3 have time last, unless --time-axis says otherwise.

    Example:
      mds import nd4j train.bin -o train.mds
    """
    from mds.importers.nd4j.reading import read_nd4j

    axes = to_time_axis(time_axis or ["2"])
    _import(partial(read_nd4j, path, time_axis=axes, only=only or None), [path], out)


def table(
    paths: Files,
    out: SetOutput,
    field: Annotated[
        list[str] | None, _columns("Read only such columns, and those named below.")
    ] = None,
    label: Annotated[list[str] | None, _columns("A column that is a label.")] = None,
    classes: Annotated[
        list[str] | None, _columns("One whose distinct values become classes.")
    ] = None,
    ragged: Annotated[list[str] | None, _columns("One of fixed size that is to be ragged.")] = None,
    metadata: Annotated[list[str] | None, _columns("One that goes into the metadata.")] = None,
    types: Annotated[
        list[str] | None,
        Option("--type", metavar="COLUMN=DTYPE", help="Cast it, as in id=text. Repeatable."),
    ] = None,
    separator: Annotated[
        str | None, _of_csv("CHARACTER", "What lies between cells, or `tab`. By default, as found.")
    ] = None,
    skip_rows: Annotated[int | None, _of_csv("N", "The lines above the table.")] = None,
    names: Annotated[str | None, _of_csv("A,B,...", "The columns, if there is no header.")] = None,
    encoding: Annotated[str | None, _of_csv("NAME", "By default, UTF-8.")] = None,
    quotes: Annotated[bool | None, Option(help="CSV: Whether quotes enclose cells.")] = None,
    escape: Annotated[
        str | None, _of_csv("CHARACTER", "What comes before a quote in a cell, if not a quote.")
    ] = None,
    null: Annotated[list[str] | None, _of_csv("TEXT", "A cell that is a null. Repeatable.")] = None,
    drop_attr: DropAttr = None,
) -> None:
    """Read Parquet, Arrow, JSON or CSV files, or a folder of them.

    Example:
      mds import table labels.csv --type id=text --label kind --classes kind -o labels.mds
      mds import table 'raw/*.parquet' --label source --classes source -o docs.mds
    """
    from mds.importers.tables import read_table

    read = partial(
        read_table,
        paths,
        fields=field or None,
        labels=label or (),
        classes=classes or (),
        ragged=ragged or (),
        metadata=metadata or (),
        types=pairs(types, "--type"),
        separator="\t" if separator in ("tab", r"\t") else separator,
        skip_rows=skip_rows,
        names=None if names is None else names.split(","),
        encoding=encoding,
        quotes=quotes,
        escape=escape,
        nulls=null or (),
        drop_attrs=drop_attr or False,
    )
    _import(read, paths, out)


def tokens(
    path: Annotated[str, Argument(metavar="FILE", help="A .bin, its .idx, or their prefix.")],
    out: SetOutput,
    dtype: Annotated[
        str | None, Option(metavar="NAME", help="That of the ids, if there is no .idx.")
    ] = None,
    eos: Annotated[
        int | None, Option(metavar="ID", help="Without an .idx, what ends each document.")
    ] = None,
) -> None:
    """Read token ids: Megatron's .bin and .idx, or a bare .bin.

    Example:
      mds import tokens train.bin --dtype uint16 --eos 50256 -o train.mds
    """
    from mds.importers.tokens import read_tokens

    _import(partial(read_tokens, path, dtype=dtype, eos=eos), [path], out)


def folder(
    path: Annotated[str, Argument(metavar="FOLDER", help="A folder, or a zip or a tar of one.")],
    out: SetOutput,
    labels: Annotated[
        FolderLabels | None, Option(help="Make the top subfolders the classes.")
    ] = None,
    skip_broken: SkipBroken = False,
    metadata: SidecarMetadata = None,
) -> None:
    """Read images and audio, with the .txt, .cls, .json and .npy files beside them.

    Example:
      mds import folder photos --labels folder -o photos.mds
      mds import folder recordings.zip -o recordings.mds
    """
    from mds.importers.media import read_folder

    options = {"labels": labels and labels.value, "skip_broken": skip_broken}
    _import(partial(read_folder, path, metadata=metadata or (), **options), [path], out)


def webdataset(
    paths: Files, out: SetOutput, skip_broken: SkipBroken = False, metadata: SidecarMetadata = None
) -> None:
    """Read WebDataset's tars.

    Example:
      mds import webdataset 'train-{000..099}.tar' -o train.mds
    """
    from mds.importers.media import read_webdataset

    read = partial(read_webdataset, paths, skip_broken=skip_broken, metadata=metadata or ())
    _import(read, paths, out)


COMMANDS = [table, folder, webdataset, tokens, mnist, idx, sequences, vectors, kaldi, arrays, nd4j]
