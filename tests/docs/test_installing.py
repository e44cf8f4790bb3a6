"""Every install command that jobtape prints or documents works as typed, although jobtape is on no package index."""

import importlib.util
import re
import shlex
import subprocess
import sys
import tomllib

import pytest
from pages import ROOT

from jobtape._base.errors import install_hint

EXTRAS = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]


def texts_in(*patterns):
    paths = [path for pattern in patterns for path in ROOT.glob(pattern) if path.is_file()]
    return {str(path.relative_to(ROOT)): path.read_text(errors="replace") for path in paths}


def test_nothing_asks_an_index_for_jobtape():
    texts = texts_in("*.md", "docs/*.md", "examples/*/*", "src/**/*.py", "src/**/*.js", "src/**/*.tmpl")
    by_name = re.compile(r"""jobtape\[|\b(pipx?|uv tool|conda) install( -\S+)* ['"]?jobtape\b""")
    assert [name for name, text in texts.items() if by_name.search(text)] == []


def test_messages_get_their_install_command_from_one_place():
    by_hand = [name for name, text in texts_in("src/**/*.py").items() if re.search("pip install|its extra,", text)]
    assert by_hand == ["src/jobtape/_base/errors.py"]


def test_every_extra_that_is_named_exists():
    everything = "".join(texts_in("*.md", "docs/*.md", "examples/*/*", "src/**/*.py").values())
    named = re.findall(r"(?:install '\.\[|install_hint\(')([\w,-]+)", everything)
    assert {"web", "cloud", "ray", "dagster"} <= set(",".join(named).split(",")) <= set(EXTRAS)


@pytest.mark.parametrize("extra", ["web", "cloud", "ray", "dagster"])
def test_a_hint_installs_the_packages_of_its_extra_into_this_python(extra):
    words = shlex.split(install_hint(extra).partition("run: ")[2])
    assert words[:4] == [sys.executable, "-m", "pip", "install"] and set(EXTRAS[extra]) <= set(words[4:])


@pytest.mark.slow
def test_pip_accepts_a_hint_as_typed():
    subprocess.run(install_hint("web").partition("run: ")[2] + " --no-index --dry-run", shell=True, check=True)


def test_without_pip_the_hint_uses_uv(monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    assert f"run: uv pip install --python {sys.executable} 'dagster>=" in install_hint("dagster")
