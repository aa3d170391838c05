"""HTML in which text stays text: only `tag` makes markup."""

import html
from collections.abc import Iterable
from typing import TypeAlias

from mds.core.display import printable

_VOID = frozenset({"img", "link", "meta"})


class Markup(str):
    """Text that is HTML already."""


Content: TypeAlias = "str | Iterable[Content] | None"


def tag(element: str, /, *content: Content, **attributes: object) -> Markup:
    """An element. In the name of an attribute, `_` stands for `-`, or is dropped at the end."""
    listed = "".join(
        f' {name.rstrip("_").replace("_", "-")}="{_joined(str(value))}"'
        for name, value in attributes.items()
    )
    start = f"<{element}{listed}>"
    return Markup(start if element in _VOID else f"{start}{_joined(content)}</{element}>")


def _joined(content: Content) -> str:
    if isinstance(content, Markup):
        return content
    if isinstance(content, str):
        return html.escape(printable(content))
    return "".join(map(_joined, content or ()))
