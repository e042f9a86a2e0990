"""Calling functions in another Python process, which has its own transformers and its own overlay setting."""

import os
import pickle
import subprocess
import sys
import traceback
from collections.abc import Callable, Mapping
from typing import Any, Self


class RemoteError(Exception):
    """The function raised. The message is its traceback."""


class Remote:
    """Functions travel by name, so their module has to be importable on the other side."""

    def __init__(self, environment: Mapping[str, str]) -> None:
        command = [sys.executable, "-m", __name__]
        self._process = subprocess.Popen(command, env=environment, stdin=subprocess.PIPE, stdout=subprocess.PIPE)

    def __call__(self, function: Callable[..., Any], *args: Any) -> Any:
        assert self._process.stdin is not None and self._process.stdout is not None
        self._process.stdin.write(pickle.dumps(pickle.dumps((function, args))))
        self._process.stdin.flush()
        failed, result = pickle.load(self._process.stdout)
        if failed:
            raise RemoteError(result)
        return result

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._process.communicate()


def serve() -> None:
    replies = os.fdopen(os.dup(sys.stdout.fileno()), "wb")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # what libraries print must not end up among the replies
    while sys.stdin.buffer.peek(1):  # type: ignore[union-attr]
        request = pickle.load(sys.stdin.buffer)
        try:
            function, args = pickle.loads(request)
            reply = pickle.dumps((False, function(*args)))
        except Exception:
            reply = pickle.dumps((True, traceback.format_exc()))
        replies.write(reply)
        replies.flush()


if __name__ == "__main__":
    serve()
