"""The commands that help to set up a cluster: `doctor` and `template`."""

import os
from collections.abc import Iterator
from importlib import resources

import click

from jobtape._base.errors import InvalidArgument, did_you_mean
from jobtape._base.settings import NOTIFY_VARIABLE, Settings, parse_from, parse_positive_duration
from jobtape._base.text import printable, say
from jobtape._cli.options import (
    account_option,
    cache_option,
    engine_arg_option,
    notify_option,
    queue_option,
    spool_option,
    store_options,
    unused_store_options,
)
from jobtape._cli.printing import echo
from jobtape._doctor.storage_checks import FAILED, OK, Check, check_cache, check_spool, check_store
from jobtape._format.launches import Resources
from jobtape._inputs.spec import CacheSpec
from jobtape._spool.folder import Spool


@click.command()
@click.option("--on", metavar="ENGINE", help="Also run probe jobs there, as in --on slurm.")
@queue_option()
@account_option()
@engine_arg_option()
@click.option("--timeout", metavar="DURATION", help="How long to wait for each.  [default: 5m]")
@notify_option(help="Send a trial message there, or with `setting` to where the settings say.", metavar="URL|setting")
@cache_option()
@spool_option()
@store_options
def doctor(
    on: str | None,
    queue: str | None,
    account: str | None,
    engine_arg: tuple[str, ...],
    timeout: str | None,
    cache: str | None,
    spool: str | None,
    store: str | None,
    credentials: str | None,
) -> int:
    """Check the set-up, and say what to fix.

    It tries the store, the spool, the input cache and an engine. Exits 1 if any of them cannot be used.
    """
    if not on and (queue or account or engine_arg or timeout):
        raise InvalidArgument("--queue, --account, --engine-arg and --timeout are for probe jobs; add --on")
    timeout_s = parse_from("--timeout", parse_positive_duration, timeout or "5m")
    settings = Settings(spool=spool, cache=cache, store=store, credentials=credentials)
    location, limits, cache_spec = settings.location(), settings.limits(), CacheSpec.of(settings)
    urls = click.get_current_context().meta.get("notify")
    policy = Settings(notify=None if urls == ("setting",) else urls).notify()
    if urls == ("setting",) and not policy.urls:
        raise InvalidArgument("--notify: the setting `notify` is not set")
    os.environ.pop(NOTIFY_VARIABLE, None)  # A probe job has no use for it.
    has_store = _report("store", check_store(location))
    passed = [
        has_store,
        _report("spool", check_spool(Spool(settings.spool()), limits)),
        _report("cache", check_cache(cache_spec)),
    ]
    if policy.urls:
        from jobtape._doctor.notify_checks import check_notify

        passed.append(_report("notify", check_notify(policy.urls, is_sent=bool(urls))))
    if on and has_store:
        from jobtape._doctor.engine_checks import EngineDoctor

        engine = EngineDoctor(on, Resources(queue=queue, account=account, arguments=engine_arg), timeout_s, say)
        passed.append(_report(on, engine.check(location, spool and settings.spool(), cache and cache_spec.path)))
    elif on:
        say("no probe job was sent, since it needs the store")
    return 0 if all(passed) else 1


def _report(part: str, checks: Iterator[Check]) -> bool:
    has_passed = True
    for check in checks:
        colour = {OK: "green", FAILED: "red"}.get(check.level, "yellow")
        echo(f"{printable(part):<6} {click.style(f'{check.level:<7}', fg=colour)}  {printable(check.text)}")
        has_passed &= check.level != FAILED
    return has_passed


_TEMPLATES = ("batchtools-slurm", "batchtools-lsf")


@click.command()
@click.argument("name", shell_complete=lambda _, __, typed: [name for name in _TEMPLATES if name.startswith(typed)])
@unused_store_options
def template(name: str) -> None:
    """Print a set-up file: batchtools-slurm or batchtools-lsf.

    \b
      jobtape template batchtools-slurm > slurm.tmpl
    """
    if name not in _TEMPLATES:
        choices = f"; there are {' and '.join(_TEMPLATES)}"
        raise InvalidArgument(f"no such template: {name!r}{did_you_mean(name, _TEMPLATES) or choices}")
    folder = resources.files("jobtape._cli") / "templates"
    shared = (folder / "batchtools.R").read_text()
    click.echo((folder / f"{name}.tmpl").read_text().replace("SHARED_CODE\n", shared), nl=False)
