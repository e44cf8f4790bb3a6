"""Draws a report's plots as SVG: one attempt's use over time, and the spread of use over tasks."""

import itertools
from collections.abc import Callable, Iterator, Sequence

from jobtape._base.units import SECOND_US, format_duration, format_size
from jobtape._cli.reports.markup import Markup, h
from jobtape._format.records import FAILED, LOST
from jobtape._jobs.usage import JobUsage, Spread, TaskUsage, given_to
from jobtape._store.tape import StoredTape

_WIDTH, _HEIGHT = 320, 80
_MOST_POINTS = 160
_GPUS_PLOTTED = 8
_HEADROOM = 1.25

_Spell = Callable[[float], str]
_CORES, _PERCENT = "{:.2f} cores".format, "{:.0f}%".format


def plots_over_time(tape: StoredTape) -> Iterator[Markup]:
    vitals, start_us = tape.status.vitals, tape.start.time_us
    if len(samples := vitals.samples) < 2:
        return
    seconds = [max(0, sample.time_us - start_us) / SECOND_US for sample in samples]

    def over_time(name: str, values: Sequence[float | None], spell: _Spell, limit: float | None = None) -> Markup:
        points = [(at, value) for at, value in zip(seconds, values, strict=True) if value is not None]
        return _line_plot(name, points, spell, limit)

    yield over_time("Memory", [sample.memory_bytes for sample in samples], format_size, given_to(tape).mem_bytes)
    steps = itertools.pairwise([(0.0, 0.0), *zip(seconds, (sample.cpu_s for sample in samples), strict=True)])
    cores = [max(0, used - before) / max(0.1, end - start) for (start, before), (end, used) in steps]
    yield over_time("CPU", cores, _CORES)
    for at, gpu in enumerate(vitals.gpus[:_GPUS_PLOTTED]):
        percents = [sample.gpu_percents[at] if at < len(sample.gpu_percents) else None for sample in samples]
        yield over_time(f"GPU {gpu.index}", percents, _PERCENT)
    if vitals.gpus:
        total = sum(gpu.memory_bytes or 0 for gpu in vitals.gpus)
        yield over_time("GPU memory", [sample.gpu_memory_bytes for sample in samples], format_size, total)


def plots_over_tasks(tasks: Sequence[TaskUsage], whole: JobUsage) -> Iterator[Markup]:
    asked = whole.asked
    figures: list[tuple[str, Spread, _Spell, float | None, Callable[[TaskUsage], list[float | None]]]] = [
        ("Memory", whole.memory_bytes, format_size, asked.mem_bytes, lambda task: [task.memory_bytes]),
        ("Time", whole.elapsed_s, format_duration, asked.time_s, lambda task: [task.elapsed_s]),
        ("CPU", whole.cores, _CORES, asked.cpus, lambda task: [task.cores]),
        ("GPU use", whole.gpu_percent, _PERCENT, None, lambda task: [gpu.mean_percent for gpu in task.gpus]),
    ]
    for name, spread, spell, limit, values_of in figures:
        if bars := sorted((value, task.state) for task in tasks for value in values_of(task) if value is not None):
            top = _top(bars[-1][0], limit, spell)
            below = f"median {spell(spread.median or 0)}", f"p95 {spell(spread.p95 or 0)}"
            yield _plot(name, spell(bars[-1][0]), [*_bars(bars, top), *_limit_line(limit, top, spell)], below)


def _bars(bars: Sequence[tuple[float, str]], top: float) -> Iterator[Markup]:
    """Where tasks share a column, a failure stands for them, or else the largest. The last column has the peak."""
    count = min(len(bars), _MOST_POINTS)
    pitch = _WIDTH / count
    for at in range(count):
        alike = bars[at * len(bars) // count : (at + 1) * len(bars) // count]
        value, state = max(alike, key=lambda bar: (at < count - 1 and bar[1] in (FAILED, LOST), bar[0]))
        y = min(_y(value, top), _HEIGHT - 1)
        box = {"x": at * pitch, "y": y, "width": pitch - (pitch >= 4), "height": _HEIGHT - y}
        yield h(f"rect {state}", **{name: f"{length:.1f}" for name, length in box.items()})


def _line_plot(name: str, points: Sequence[tuple[float, float]], spell: _Spell, limit: float | None) -> Markup:
    if len(points) < 2:
        return Markup()
    step, (first_s, _), (last_s, _) = -(-len(points) // _MOST_POINTS), points[0], points[-1]
    peaks = [max(points[at : at + step], key=lambda point: point[1]) for at in range(0, len(points), step)]
    top = _top(peak := max(value for _, value in peaks), limit, spell)
    line = " ".join(f"{(at - first_s) / (last_s - first_s or 1) * _WIDTH:.1f},{_y(value, top)}" for at, value in peaks)
    shapes = [h("polygon", points=f"0,{_HEIGHT} {line} {_WIDTH},{_HEIGHT}"), h("polyline", points=line)]
    below = format_duration(first_s), format_duration(last_s)
    return _plot(name, spell(peak), [*shapes, *_limit_line(limit, top, spell)], below)


def _plot(name: str, peak: str, shapes: Sequence[Markup], below: tuple[str, str]) -> Markup:
    return h(
        "div plot",
        h("div pair", h("b", name), h("span muted", f"peak {peak}")),
        h("svg", *shapes, viewBox=f"0 0 {_WIDTH} {_HEIGHT}", role="img", aria_label=f"{name}: peak {peak}"),
        h("div pair muted axis", *(h("span", label) for label in below)),
    )


def _limit_line(limit: float | None, top: float, spell: _Spell) -> Iterator[Markup]:
    if limit:
        yield h("path limit", d=f"M0 {_y(limit, top)}H{_WIDTH}")
        yield h("text", f"limit {spell(limit)}", x=2, y=_y(limit, top) - 3)


def _top(peak: float, limit: float | None, spell: _Spell) -> float:
    return max(peak, 100) if spell is _PERCENT else max(peak, limit or 0) * _HEADROOM or 1


def _y(value: float, top: float) -> float:
    return round(_HEIGHT * (1 - value / top), 1)
