"""Makes a job's Python hand each printed line to the recorder at once, so that a kill cannot take it.

jobtape puts this folder first on PYTHONPATH. Any version of Python may run this file, and it must never raise.
PYTHONUNBUFFERED is no substitute: it drops the rest of a write that a signal interrupts, and splits lines.
"""

import os
import sys

for stream in (sys.stdout, sys.stderr):
    try:
        found = os.fstat(stream.fileno())
        if str(found.st_dev) + ":" + str(found.st_ino) in os.environ["JOBTAPE_PIPES"].split():
            if hasattr(stream, "reconfigure"):
                stream.reconfigure(line_buffering=True)
            elif not stream.line_buffering:  # Python 3.6 is still the system's own on many clusters.
                type(stream).__init__(stream, stream.buffer, stream.encoding, stream.errors, "\n", True)  # type: ignore[call-arg]
    except Exception:
        pass

# Now step aside, and let Python find the sitecustomize that it would have found without this one.
# If there is none, the import fails in the way that Python expects and ignores.
here = os.path.dirname(os.path.abspath(__file__))
sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != here]
this_module = sys.modules.pop(__name__)
__import__(__name__)
