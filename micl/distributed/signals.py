"""Defers the signals that stop a job, so that it can write a checkpoint first."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

STOP_SIGNALS = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGUSR2") if hasattr(signal, name)]
"""Ctrl-C, a scheduler's termination notice, and submitit's requeue request."""


@contextmanager
def defer_signals() -> Iterator[list[int]]:
    """Yields the list of signals received so far. Each is raised again for its original handler on exit."""
    received_signals: list[int] = []
    original_handlers: dict[int, Any] = {}
    if threading.current_thread() is threading.main_thread():
        for signal_number in STOP_SIGNALS:
            # None denotes a handler that was installed from C, which Python could not restore.
            if signal.getsignal(signal_number) not in (None, signal.SIG_IGN):
                original_handlers[signal_number] = signal.signal(
                    signal_number, lambda number, _: received_signals.append(number)
                )
    try:
        yield received_signals
    finally:
        for signal_number, handler in original_handlers.items():
            signal.signal(signal_number, handler)
        for signal_number in dict.fromkeys(received_signals):
            signal.raise_signal(signal_number)
