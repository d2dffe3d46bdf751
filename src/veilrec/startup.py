"""Set-up of the processes that veilrec owns: the command and its workers."""

import atexit
import gc


def collect_rarely() -> None:
    """The libraries make many objects that last. Searching them for cycles would cost half a second."""
    gc.set_threshold(50_000)
    atexit.register(gc.freeze)
