"""A filter that hides a secret must reach a call's process."""

import subprocess
import sys
from pathlib import Path

import pytest

SCRIPT = """
import logging, lab, jobtape
HIDDEN = set()
def hide(record): return record.msg not in HIDDEN
logging.root.handlers[0].addFilter(hide)
logging.getLogger("lab").addFilter(hide)
def call(text):
    import lab
    logging.getLogger("lab").warning(text), lab.warn(text)
def warn_of_both(pool):
    for text in ("first", "second"):
        HIDDEN.add(text)
        pool.submit(call, text).result(), pool.submit(lab.warn, text).result()
with jobtape.Executor(job="fit") as pool:
    warn_of_both(pool)
    pool.submit(call, "open").result()
"""
LAB = """
import logging
logging.basicConfig(filename="root.log", format="%(message)s")
def warn(text): logging.warning(text)
"""


@pytest.mark.slow
def test_a_script_s_filters_hold_on_what_a_module_has_set_up(jt):
    Path("lab.py").write_text(LAB)
    Path("script.py").write_text(SCRIPT)
    subprocess.run([sys.executable, "script.py"], check=True)
    assert Path("root.log").read_text() == "open\n" * 2


UNPICKLABLE = """
import logging, threading, jobtape
class Hide(logging.Formatter):
    def __init__(self): super().__init__(); self.lock = threading.Lock()
    def filter(self, record): return "hidden" not in record.msg
    def format(self, record): return record.msg.replace("hidden", "")
class Unloadable(Hide):
    def __reduce__(self): return int, ("x",)
def add(name, handler):
    logging.getLogger(name).addHandler(handler)
    return handler
logging.getLogger("on_logger").addFilter(Hide())
add("on_handler", logging.StreamHandler()).addFilter(Hide())
add("on_handler", logging.FileHandler("plain.log"))
add("formatted", logging.StreamHandler()).setFormatter(Hide())
add("unloadable", logging.StreamHandler()).addFilter(Unloadable())
def call():
    for name in ("on_logger", "on_handler.child", "formatted", "unloadable.child", "unloadable"):
        logging.getLogger(name).warning("hidden")
    logging.getLogger("other").warning("open")
with jobtape.Executor(job="fit") as pool:
    pool.submit(call).result(), pool.submit(call).result()
"""


@pytest.mark.slow
def test_what_would_pass_through_a_filter_that_cannot_be_pickled_is_dropped(jt):
    Path("script.py").write_text(UNPICKLABLE)
    said = subprocess.run([sys.executable, "script.py"], check=True, capture_output=True).stderr
    tape = jt("logs", "fit/1")
    tape = tape.stdout + tape.stderr
    assert b"hidden" not in said + tape and b"open" in tape and Path("plain.log").read_text() == "hidden\n" * 2
    assert said.count(b"cannot be pickled") == 3 and tape.count(b"cannot be pickled") == 4
