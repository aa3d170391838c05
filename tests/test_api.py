"""The public names, signatures, commands and flags, against api.txt.

A line there may be added, or gain an optional parameter. Any other change breaks users' programs.
After an addition, run `python -m tests.test_api` to write the file again.
"""

import ast
import difflib
import inspect
import io
import re
from dataclasses import fields, is_dataclass
from pathlib import Path
from typing import get_args, get_overloads, get_type_hints

import mds
from mds.cli.app import build
from mds.storage.save import FileOptions, SaveOptions
from tests.support import ROOT, speech

PINNED = Path(__file__).with_name("api.txt")
FRAMEWORKS = {
    "keras": "mds/keras/__init__.py",
    "ray": "mds/ray/__init__.py",
    "torch": "mds/torch/*.py",
    "transformers": "mds/transformers/*.py",
}
# Users get these from a call, so their constructors are private.
NEVER_BUILT = {"LazyDataSet", "Loader", "Batch", "Normalizer"}
OPERATORS = {
    *("__arrow_c_stream__", "__contains__", "__enter__", "__eq__", "__exit__"),
    *("__call__", "__getitem__", "__iter__", "__len__", "__next__"),
}


def is_public(name):
    return not name.startswith("_") or name in OPERATORS


def with_saving_spelled_out(text, annotated):
    """`**saving` as the keywords that it stands for, so that each is pinned and tested."""
    options = SaveOptions if "SaveOptions" in str(annotated) else FileOptions
    keywords = [f"{name}={True if name == 'sync' else None}" for name in options.__annotations__]
    return text.replace("**saving", "*, " * ("*, " not in text) + ", ".join(keywords))


def signature(function):
    parameters = inspect.signature(function).parameters.values()
    bare = [each.replace(annotation=each.empty) for each in parameters if each.name != "self"]
    return with_saving_spelled_out(str(inspect.Signature(bare)), inspect.signature(function))


def members(name, cls):
    own = [base for base in cls.__mro__ if base.__module__.startswith("mds.")]
    names = {member for base in own for member in vars(base)}
    if is_dataclass(cls):
        names |= {field.name for field in fields(cls)}
    return [member_line(name, cls, member) for member in sorted(filter(is_public, names))]


def member_line(name, owner, member):
    value = getattr(owner, member, None)
    is_method = inspect.isroutine(value) and member not in OPERATORS
    return f"{name}.{member}{signature(value) if is_method else ''}"


def results():
    """What calls return, of types that `mds` does not export. Only these members are public."""
    data, file = speech(), io.BytesIO()
    data.save(file)
    file.seek(0)
    audio, tokens = data.schema["audio"], mds.open(data).features["tokens"]
    for name, result, public in [
        ("Batches", data.batches(1), "__len__ __next__ epochs_completed"),
        ("Batches", data.batches(1), "load_state_dict state_dict"),
        ("FieldSchema", audio, "classes depth dtype mask name pad_value role shape time_axis"),
        ("FieldSchema.mask", audio.mask, "depth dtype shape"),
        ("LazyArray", tokens, "__getitem__ __iter__ __len__"),
        ("LazyArray", tokens, "dtype lengths nbytes ndim shape"),
        ("Packed", mds.pack(data, "tokens"), "clip data labels mask"),
        ("Recovery", mds.recover(file, io.BytesIO()), "lost saved tail_unknown"),
        ("Schema", data.schema, "__contains__ __getitem__ __iter__ __len__"),
        ("Schema", data.schema, "attrs fields has_metadata"),
        ("Stats", data.stats("audio"), "count max mean min std"),
    ]:
        yield from (member_line(name, result, m) for m in public.split() if hasattr(result, m))


def package():
    for name in mds.__all__:
        value = getattr(mds, name)
        if not inspect.isclass(value):
            yield f"mds.{name}{signature(value)}"
        elif issubclass(value, Exception):
            yield f"mds.{name}: {', '.join(base.__name__ for base in value.__bases__)}"
        else:
            yield f"mds.{name}{'' if name in NEVER_BUILT else signature(value)}"
            yield from members(f"mds.{name}", value)
    yield from results()


def parsed_signature(function):
    annotated = ast.unparse(function.args)
    for node in ast.walk(function.args):
        if isinstance(node, ast.arg):
            node.annotation = None
    bare = re.sub(r"^self(, |$)", "", ast.unparse(function.args))
    return with_saving_spelled_out(f"({bare})", annotated)


def parsed_class(name, cls, nodes):
    bases = [nodes[base] for base in map(ast.unparse, cls.bases) if base in nodes]
    body = [node for each in [*bases, cls] for node in each.body]
    methods = {node.name: node for node in body if isinstance(node, ast.FunctionDef)}
    is_built = "__init__" in methods and cls.name not in NEVER_BUILT
    yield f"{name}{parsed_signature(methods['__init__']) if is_built else ''}"
    for node in cls.body:
        if isinstance(node, ast.AnnAssign) and is_public(node.target.id):
            yield f"{name}.{node.target.id}"
    for member in filter(is_public, methods):
        decorators = map(ast.unparse, methods[member].decorator_list)
        is_method = "property" not in decorators and member not in OPERATORS
        yield f"{name}.{member}{parsed_signature(methods[member]) if is_method else ''}"


def frameworks():
    """From their source, so that no framework has to be installed."""
    for module, path in FRAMEWORKS.items():
        nodes = {
            ast.unparse(node.targets[0]) if isinstance(node, ast.Assign) else node.name: node
            for file in [ROOT / "mds/dataset/feed.py", *ROOT.glob(path)]
            for node in ast.parse(file.read_text("utf-8")).body
            if isinstance(node, ast.Assign | ast.ClassDef | ast.FunctionDef)
        }
        for name in ast.literal_eval(nodes["__all__"].value):
            if name == "Trainer":  # Its arguments and methods are Hugging Face's.
                yield f"mds.{module}.{name}"
            elif isinstance(nodes[name], ast.ClassDef):
                yield from sorted(parsed_class(f"mds.{module}.{name}", nodes[name], nodes))
            else:
                yield f"mds.{module}.{name}{parsed_signature(nodes[name])}"


def usage(parameter):
    if parameter.param_type_name == "argument":
        word = parameter.name.upper() + "..." * (parameter.nargs == -1)
    else:
        word = "/".join(sorted([*parameter.opts, *parameter.secondary_opts]))
        word += "" if parameter.is_flag else "="
    return word if parameter.required else f"[{word}]"


def commands(name, command):
    arguments = [usage(each) for each in command.params if each.param_type_name == "argument"]
    yield " ".join([name, *arguments])
    flags = [usage(each) for each in command.params if each.param_type_name == "option"]
    yield from (f"{name} {flag}" for flag in sorted(flags))
    for word, subcommand in sorted(getattr(command, "commands", {}).items()):
        yield from commands(f"{name} {word}", subcommand)


def surface():
    return [*package(), *frameworks(), *commands("$ mds", build())]


def test_the_public_surface_is_as_pinned():
    pinned = PINNED.read_text("utf-8").splitlines()
    changes = list(difflib.unified_diff(pinned, surface(), "api.txt", "now", n=0, lineterm=""))
    assert not changes, "\n".join(changes)


def test_the_reference_has_every_name_and_signature():
    page = " ".join((ROOT / "docs/api.md").read_text("utf-8").replace('"', "'").split())
    page = page.replace("**saving", re.search(r"`\*\*saving` stands for .*?`(.*?)`", page)[1])
    missing = []
    for line in [*package(), *frameworks()]:
        name, parameters = re.match(r"[\w.]*\.(\w+)(\(.*\))?", line).groups("")
        pattern = rf"[`.]{name}{re.escape(parameters) or '[`(]'}"
        if name not in OPERATORS and not re.search(pattern, page):
            missing.append(line)
    assert missing == []


def test_overloads_take_every_keyword():
    for call in (
        *(mds.merge, mds.Feed.__init__),
        *(mds.MultiDataSet.map, mds.MultiDataSet.batches),
    ):
        first, second, *_ = get_overloads(call)
        for each in (first, second):
            (options,) = get_args(get_type_hints(each)["options"])
            named = inspect.signature(each).parameters.keys() - {"options"}
            taken = re.findall(r"[( ](\w+)(?=[=,)])", signature(call))
            assert (named | options.__annotations__.keys()) - {"self"} == set(taken)


def test_dir_lists_the_public_names():
    assert dir(mds) == sorted([*mds.__all__, "__version__"])


if __name__ == "__main__":
    PINNED.write_text("\n".join(surface()) + "\n", "utf-8")
