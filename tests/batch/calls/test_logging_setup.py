"""A filter that hides a secret must reach a call's process."""

import subprocess
import sys
from pathlib import Path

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


def test_a_script_s_filters_hold_on_what_a_module_has_set_up(jt):
    Path("lab.py").write_text(LAB)
    Path("script.py").write_text(SCRIPT)
    subprocess.run([sys.executable, "script.py"], check=True)
    assert Path("root.log").read_text() == "open\n" * 2
