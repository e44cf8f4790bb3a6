"""Loading the capture supervisor quickly, since that is most of what a process's first capture waits for."""

import gc
import sys

_UNWANTED = "typing_extensions"  # msgspec loads it if it can, with `inspect` and `ast`, and needs none of them.


def main() -> None:
    gc.disable()  # Loading makes many objects and no garbage.
    sys.modules.setdefault(_UNWANTED, None)  # type: ignore[arg-type]
    from jobtape._runner import capture_supervisor

    del sys.modules[_UNWANTED]  # A cloud's client does need it.
    gc.freeze()
    gc.enable()
    capture_supervisor.main()
