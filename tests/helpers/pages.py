"""The README and the pages of docs/, as a reader who tries their examples meets them."""

import os
import re
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parents[2]
PAGES = {path.stem.lower(): path for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}

_FENCE = re.compile(r"(?ms)^ *```(\w*)\n(.*?)^ *```$")
_INTERPRETERS = {"sh": "bash", "python": sys.executable, "r": "Rscript"}
_ELSEWHERE = re.compile(r"://(?!127\.0\.0\.1|localhost)|[\s=\"'<>]/(?!dev/)[a-z]+/")

# Every command that fails is noted, and the rest still run. A server is left running, on a port of its own.
_SHELL = """
set -o pipefail
trap 'echo "$? $BASH_COMMAND" >> "$FAILURES"' ERR
serve() { read -r url < <(exec jobtape serve --port 0) && echo "$url" && port=${url##*:} && port=${port%%/*}; }
"""


class Block(NamedTuple):
    language: str
    text: str


def blocks_of(name):
    return [Block(*found) for found in _FENCE.findall(PAGES[name].read_text())]


def examples_of(name):
    return [block for block in blocks_of(name) if block.language in _INTERPRETERS]


def prose_of(name):
    return _FENCE.sub("", PAGES[name].read_text())


class Reader:
    """Runs examples in the working folder. `means` maps what a page makes up, such as a job's id, to a real one."""

    def __init__(self, name, examples):
        self.means = {}
        self._name, self._left = name, list(examples)

    def block(self, part):
        """The text of the page's first block that holds `part`, of any language."""
        return self._real(next(block.text for block in blocks_of(self._name) if part in block.text))

    def take(self, part):
        """The same for an example that the test will run in its own way."""
        return self._real(self._take(part).text)

    def run(self, part, before="", fails=()):
        """Runs the next example that holds `part`, and returns what it prints.

        `fails` has the start of each command that is meant to fail, after its status: "1 jobtape map".
        """
        return self._run(self._take(part), before, fails)

    def run_in_one_shell(self, before="", fails=()):
        """Runs all the examples that are left in order, as if they were typed into one terminal."""
        whole, self._left = Block("sh", "".join(block.text for block in self._left)), []
        return self._run(whole, before, fails)

    def run_the_rest(self):
        while self._left:
            self._run(self._left.pop(0))

    def _take(self, part):
        found = [block for block in self._left if part in block.text]
        assert found, f"{self._name} has no example left with {part!r}"
        self._left.remove(found[0])
        return found[0]

    def _real(self, text):
        for made_up, real in self.means.items():
            text = text.replace(made_up, str(real))
        return text

    def _run(self, block, before="", fails=()):
        unmapped = re.sub("|".join([*map(re.escape, self.means), "#.*"]), "X", block.text)
        assert not _ELSEWHERE.search(unmapped), f"give its address or absolute path a stand-in:\n{block.text}"
        text, failures = self._real(block.text), Path("example.failures").absolute()
        if block.language == "sh":
            text = _SHELL + before + "\n" + re.sub(r"jobtape serve( &)?", "serve", text).replace(":8273", ":$port")
        else:
            text = before + "\n" + text
        Path("example").write_text(text)
        failures.write_text("")
        with open("example.out", "w+") as output:  # Not a pipe, which what is left running would hold open.
            command, environment = [_INTERPRETERS[block.language], "example"], os.environ | {"FAILURES": str(failures)}
            status = subprocess.call(command, stdin=subprocess.DEVNULL, stdout=output, stderr=output, env=environment)
        shown, failed = Path("example.out").read_text(), failures.read_text().splitlines()
        is_as_meant = len(failed) == len(fails) and all(map(str.startswith, failed, fails))
        assert is_as_meant and (fails or not status), f"{block.text}\nexit {status}, after {failed}:\n{shown}"
        return shown
