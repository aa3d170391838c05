"""Which storage options are secret, and which pickles may hold them."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from mds.base.callers import callers
from mds.storage.io.remote.urls import shown

_SECRET_NAME = re.compile("key|secret|token|pass|pwd|auth|cred|sas|sig|conn|cookie", re.IGNORECASE)
# Values of those options that are no secret, because they only name a way to log in.
_LOGIN_METHODS = ("anon", "google_default", "cloud", "cache", "s3v4")
# Modules that only do the pickling. Their caller decides where the pickle goes.
_PICKLERS = re.compile(r"(mds\.(core|storage)|pickle|dill|(.*\.)?cloudpickle)(\.|$)")
# Modules whose pickles go straight to a worker, or never leave the process.
_SENDERS = re.compile(
    r"(copy|mds\.distributed|multiprocess(ing)?|(joblib\.externals\.)?loky"
    r"|ray\.(_private|_common|remote_function|actor|data|util))(\.|$)"
)
_MAX_REMEMBERED = 100_000

_remembered: dict[tuple[str, str], tuple[str, Mapping[str, Any]]] = {}


def is_pickled_for_a_worker() -> bool:
    """Whether the pickle that is being made goes to a worker. Any other may end up in a file.

    `pickle` does not tell an object where it goes, so this inspects the call stack.
    """
    modules = (module for module, _ in callers() if not _PICKLERS.match(module))
    return bool(_SENDERS.match(next(modules, "")))


def remember(name: str, public: Mapping[str, Any], text: str, options: Mapping[str, Any]) -> None:
    """Keep the secrets that a pickle leaves out, in case this same process loads it."""
    _remembered[name, repr(public)] = text, options
    if len(_remembered) > _MAX_REMEMBERED:
        _remembered.pop(next(iter(_remembered)), None)


def recalled(name: str, public: Mapping[str, Any]) -> tuple[str, Mapping[str, Any]]:
    """The full URL and options if this process remembered them, or else the public ones."""
    return _remembered.get((name, repr(public)), (name, public))


def public_options(options: Mapping[str, Any]) -> dict[str, Any]:
    """The options without secrets. Headers and objects are left out too, as they may hold some."""
    public: dict[str, Any] = {}
    for name, value in options.items():
        if value is None or isinstance(value, int | float):
            public[name] = value
        elif _SECRET_NAME.search(str(name)) or "header" in str(name).lower():
            if isinstance(value, str) and value in _LOGIN_METHODS:
                public[name] = value
        elif isinstance(value, Mapping):
            public[name] = public_options(value)
        elif isinstance(value, str):
            public[name] = shown(value)
    return public


def secrets_in(value: object, is_secret: bool = False) -> Iterator[str]:
    """The secret strings among nested options, to remove them from messages."""
    if isinstance(value, Mapping):
        for name, each in value.items():
            yield from secrets_in(each, is_secret or bool(_SECRET_NAME.search(str(name))))
    elif is_secret and isinstance(value, str):
        yield value
