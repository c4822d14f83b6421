"""The subprocess of `IsolatedBaseline`: reads pickled cases, and writes (seconds, result) for each."""

import os
import pickle
import runpy
import sys
import time
from typing import Any


def main(script: str, thread_count: str, clock_name: str) -> None:
    # Redirect stdout, so that the baseline's output cannot corrupt the responses.
    responses = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)

    def send_response(content: Any) -> None:
        responses.write(pickle.dumps(content))
        responses.flush()

    try:
        function = runpy.run_path(script)["prepare"](int(thread_count))
    except ImportError as error:
        send_response(str(error))
        return
    send_response(None)
    clock = getattr(time, clock_name)
    while sys.stdin.buffer.peek(1):
        case = pickle.load(sys.stdin.buffer)
        start = clock()
        result = function(case)
        send_response((clock() - start, result))


if __name__ == "__main__":
    main(*sys.argv[1:])
