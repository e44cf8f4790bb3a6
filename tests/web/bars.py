"""Real programs with progress bars, and what a real terminal emulator makes of their output.

Each calls `pause` where a test may look. As a script, one prints for real, and waits there for a line of input.
"""

import io
import sys

import pyte

STEPS = 4


def nested_tqdm(stdout, stderr, pause, steps=STEPS):
    from tqdm import tqdm

    options = {"file": stderr, "mininterval": 0, "miniters": 1, "ncols": 40, "bar_format": "{desc} {bar} {n}/{total}"}
    for epoch in tqdm(range(2), "epoch", **options):
        for step in tqdm(range(steps), "batch", leave=False, **options):
            if step == 1:
                list(tqdm(range(2), "check", leave=False, **options))
            if step % (steps // 2) == 0:
                with tqdm.external_write_mode(stderr):  # This is `tqdm.write`, for streams that are not `sys`'s.
                    stdout.write(f"loss {epoch}.{step}\n")
                pause()
    pause()
    stdout.write("done\n")


def rich_bars(stdout, _stderr, pause, steps=STEPS):
    from rich.console import Console
    from rich.progress import BarColumn, MofNCompleteColumn, Progress

    console = Console(file=stdout, force_terminal=True, force_interactive=True, width=60, _environ={"TERM": "xterm"})
    options = {"console": console, "auto_refresh": False, "redirect_stdout": False, "redirect_stderr": False}
    with Progress("{task.description}", BarColumn(), MofNCompleteColumn(), **options) as progress:
        tasks = [progress.add_task(name, total=steps) for name in ("load", "fit", "save")]
        for step in range(steps):
            for task in tasks:
                progress.update(task, advance=1, refresh=True)
            console.print(f"[red]loss[/] {step}")
            pause()
    stdout.write("done\n")


def writes_of(program, **options):
    """Returns the stream and the bytes of each write. A pause is None."""
    writes = []

    class Stream(io.StringIO):
        encoding = "utf-8"

        def write(self, text):
            writes.extend([(self.name, text.encode())] * bool(text))

    stdout, stderr = Stream(), Stream()
    stdout.name, stderr.name = "stdout", "stderr"
    program(stdout, stderr, lambda: writes.append(None), **options)
    return writes


def in_terminal(writes):
    """Returns the rows that one terminal would show for both streams."""
    data = b"".join(data for _, data in filter(None, writes))
    screen = pyte.Screen(80, 1000)
    pyte.ByteStream(screen).feed(data.replace(b"\n", b"\r\n"))
    rows = ("".join(row[column].data for column in range(80)) for _, row in sorted(screen.buffer.items()))
    return trimmed(rows)


def trimmed(rows):
    return "\n".join(row.rstrip() for row in rows).rstrip().splitlines()


if __name__ == "__main__":
    globals()[sys.argv[1]](sys.stdout, sys.stderr, lambda: sys.stdout.flush() or sys.stdin.readline())
