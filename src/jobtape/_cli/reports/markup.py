"""Builds HTML. Any string that was not built here is text: it is masked, cut to a length and escaped."""

import html
from collections.abc import Callable, Iterable
from typing import TypeVar

from jobtape._base.units import count_of
from jobtape._cli.reports.content import shareable

T = TypeVar("T")

LINE_CHARS = 500


class Markup(str):
    """HTML that may go into a page as it is."""


def h(opening: str, *children: str | None, **attributes: object) -> Markup:
    """Returns an element. `opening` is its name and then its classes, as in "p muted". Empty children are dropped."""
    name, _, classes = opening.partition(" ")
    named = {"class": classes or None, **attributes}.items()
    spelled = "".join(f' {key.replace("_", "-")}="{html.escape(str(one))}"' for key, one in named if one is not None)
    return Markup(f"<{name}{spelled}>{joined(children)}</{name}>")


def joined(children: Iterable[str | None]) -> Markup:
    return Markup("".join(one if isinstance(one, Markup) else text(one) for one in children if one))


def text(words: str, most_chars: int = LINE_CHARS) -> Markup:
    return Markup(html.escape(shareable(words, most_chars), quote=False))


def fitting(items: Iterable[T], draw: Callable[[T], Markup], most_bytes: int) -> list[Markup]:
    """Draws items in order, for as long as they fit."""
    drawn = []
    for one in map(draw, items):
        if (most_bytes := most_bytes - len(one.encode())) < 0:
            break
        drawn.append(one)
    return drawn


def left_out(count: int, noun: str, command: str = "") -> Markup | None:
    """Says how many things had no room, and which command shows them."""
    if count <= 0:
        return None
    see = [" See ", h("code", f"jobtape {command}"), "."] if command else []
    return h("p muted omitted", f"This page leaves out {count_of(count, f'more {noun}')}.", *see)
