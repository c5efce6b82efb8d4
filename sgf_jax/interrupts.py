"""Graceful shutdown: lets a command finish its current step and close its files after SIGINT or SIGTERM."""

import contextlib
import signal
import threading
from collections.abc import Iterator


@contextlib.contextmanager
def catch_stop_signals() -> Iterator[threading.Event]:
    """Yields an event that SIGINT (Ctrl-C) and SIGTERM set, instead of terminating the process.

    A second SIGINT goes to the previous handler, and so interrupts at once. A second SIGTERM does not, because job
    schedulers send it repeatedly. Outside the main thread, Python cannot install handlers, and the event is never set.
    """
    stop_requested = threading.Event()
    is_main_thread = threading.current_thread() is threading.main_thread()
    signal_numbers = (signal.SIGINT, signal.SIGTERM) if is_main_thread else ()

    def handle_signal(signal_number: int, _: object) -> None:
        stop_requested.set()
        if signal_number == signal.SIGINT:
            signal.signal(signal.SIGINT, previous_handlers[signal.SIGINT])

    previous_handlers = {signal_number: signal.signal(signal_number, handle_signal) for signal_number in signal_numbers}
    try:
        yield stop_requested
    finally:
        for signal_number, handler in previous_handlers.items():
            signal.signal(signal_number, handler)
