"""What the user docs show, and programs may therefore rely on.

A line of released/surface.txt may be added, and never changed or taken away.
`python tests/released/test_surface.py > tests/released/surface.txt` writes it.
"""

import dis
import inspect
import itertools
import re
import typing
from pathlib import Path

import click

import jobtape
from jobtape._base.settings import _FROM_CONFIG, _FROM_ENVIRONMENT
from jobtape._batch.client import RecordingAndEngineOptions
from jobtape._cli.main import commands
from jobtape._diagnosis.evidence import ADVICE
from jobtape._diagnosis.findings import Evidence
from jobtape._format.records import STATES
from jobtape._web.routes import JsonRoutes
from jobtape._web.server import STREAM_ROUTES

# The Executor shares its type of keywords with `run`, but refuses these.
REFUSED = {f"jobtape.Executor(*, {keyword}=)" for keyword in ("task", "quiet", "echo")}


def test_the_surface_is_as_released():
    released, present = (set(Path(__file__).parent.joinpath("surface.txt").read_text().splitlines()), surface())
    assert not released - present, "programs written against these would break"
    assert not present - released, "these are new; if they are meant to stay for good, add them"


def test_the_user_docs_show_every_name_of_the_surface():
    docs = Path(__file__).parents[2] / "docs"
    pages = [path for path in docs.glob("*.md") if path.stem not in ("architecture", "format", "benchmarks")]
    shown = set(re.findall(r"\w+", "".join(path.read_text() for path in pages)))
    names = {re.findall(r"[a-zA-Z]\w*", re.sub(r" VALUE.*|=.*", "", line))[-1] for line in surface()}
    assert names - shown == {"fn", "args", "cancel_futures"}  # Python's own docs show these, for every Executor.


def surface():
    names = (line for name in jobtape.__all__ for line in of_python(f"jobtape.{name}", getattr(jobtape, name)))
    lists = {"state": STATES, "cause": ADVICE, "variable": _FROM_ENVIRONMENT, "setting": _FROM_CONFIG}
    words = (f"{kind} {word}" for kind, found in lists.items() for word in found)
    evidence = of_python("jobtape.Finding.evidence[0]", Evidence)
    return set(itertools.chain(names, evidence, words, of_command("jobtape", commands), of_routes())) - REFUSED


def of_python(name, thing):
    yield name
    if inspect.isfunction(thing):
        yield from of_parameters(name, thing)
    elif inspect.isclass(thing):
        yield from (f"{name} is {base.__name__}" for base in thing.__mro__[1:-1] if is_public(base))
        for base in (base for base in thing.__mro__ if base.__module__.startswith("jobtape")):
            fields = (*vars(base), *vars(base).get("__annotations__", ()), *set_by_init(base))
            for member in (field for field in fields if not field.startswith("_")):
                yield from of_python(f"{name}.{member}", vars(base).get(member))
        if thing in (jobtape.Store, jobtape.Executor):  # Users make no others.
            yield from of_parameters(name, thing.__init__)


def set_by_init(kind):
    code = getattr(vars(kind).get("__init__"), "__code__", None)
    return [step.argval for step in dis.get_instructions(code) if step.opname == "STORE_ATTR"] if code else []


def is_public(base):
    return base.__name__ in jobtape.__all__ or base in (ValueError, LookupError)


def of_parameters(name, function):
    parameters = [one for one in inspect.signature(function).parameters.values() if one.name != "self"]
    for place, one in enumerate(parameters):
        if one.kind is one.VAR_KEYWORD and "Options" in str(one.annotation):
            (options,) = typing.get_args(one.annotation) or [RecordingAndEngineOptions]  # `run` imports its own late.
            yield from (f"{name}(*, {keyword}=)" for keyword in options.__annotations__)
        else:
            where = "*" if one.kind is one.KEYWORD_ONLY else place
            yield f"{name}({where}, {one.replace(annotation=one.empty)})"


def of_command(name, command):
    yield name
    for one in command.params:
        value = "" if getattr(one, "is_flag", False) else " VALUE" + "…" * (one.multiple or one.nargs < 0)
        if isinstance(one, click.Option) and not one.hidden:
            yield from (f"{name} {flag}{value}" for flag in (*one.opts, *one.secondary_opts))
        yield from (f"{name} {one.opts[-1]} {choice}" for choice in getattr(one.type, "choices", ()))
    if isinstance(command, click.Group):
        context = click.Context(command)
        for below in command.list_commands(context):
            yield from of_command(f"{name} {below}", command.get_command(context, below))


def of_routes():
    json_routes = {name: route.parameters.split() for name, route in JsonRoutes(None, "").routes.items()}
    for name, parameters in (json_routes | STREAM_ROUTES).items():
        yield f"GET /api/v1/{name}"
        yield from (f"GET /api/v1/{name}?{parameter}" for parameter in parameters)


if __name__ == "__main__":
    print(*sorted(surface()), sep="\n")
