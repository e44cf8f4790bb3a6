"""How a value stays text at some spot of a bash script. A spot that is misjudged misquotes it."""

import re
from typing import NamedTuple

_MEANS_ITSELF = re.compile(r"[\w@%+:,./-]+", re.ASCII)
_TOKEN = re.compile(r"""(?s)\\.|\$[('$]|<<<|(?<!\S)#|.""")
_HERE_DOCUMENT = re.compile(r"""<<-?[ \t]*(['"\\]?)([A-Za-z_][\w.-]*)['"]?""")
_CLOSERS = {"'": ("'", "$'", "\\'"), "$'": ("'", "$'"), '"': ('"',), "$(": (")",), "(": (")",), "#": ("\n", "\\\n")}


class Spot(NamedTuple):
    """`quote` is the single quote that is open, and `end_word` ends the here-document that is.

    Where it `binds`, even a plain word would become part of the syntax, as in `$prefix{}` and `{}>file`.
    """

    quote: str = ""
    binds: bool = False
    end_word: str = ""
    expands: bool = True

    def takes_as_text(self, value: str) -> bool:
        if value and value in self.end_word and self.expands:
            return False
        if not self.expands:
            return "\n" not in value and value.strip() != self.end_word
        return not self.binds and _MEANS_ITSELF.fullmatch(value) is not None

    def reference_to(self, variable: str) -> str:
        word = f'${{{variable}+"${{{variable}}}"}}'  # One word, whether or not it stands in double quotes.
        return f"'{word}{self.quote}" if self.quote else word


def spot_between(before: str, after: str) -> Spot:
    binds = bool(re.search(r"\$[A-Za-z_]\w*\Z", before)) or after.startswith(("<", ">"))
    opened, awaited, at = [""], list[re.Match[str]](), 0
    while match := _TOKEN.match(before, at):
        token, at, inside = match[0], match.end(), opened[-1]
        if token in _CLOSERS.get(inside, ()):
            opened.pop()
        elif inside in ("'", "$'", "#") or (inside == '"' and token != "$("):
            continue
        elif token in _CLOSERS:
            opened.append(token)
        elif here := _HERE_DOCUMENT.match(before, match.start()):
            awaited, at = [*awaited, here], here.end()
        while token == "\n" and awaited:
            here = awaited.pop(0)
            if not (end := re.compile(rf"(?m)^\t*{re.escape(here[2])}\n").search(before, at)):
                return Spot("", binds, here[2], expands=not here[1])
            at = end.end()
    return Spot(opened[-1] if opened[-1].endswith("'") else "", binds)
