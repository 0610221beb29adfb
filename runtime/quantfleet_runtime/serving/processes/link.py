"""Calls from one of a server's processes to another, over a socket pair that nobody else can reach."""

import pickle
import socket
import threading
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any


class LinkClosedError(Exception):
    """The other process has ended, or has not answered within the socket's timeout."""


class Link:
    """Blocks. Pickle's protocol 5 moves a tensor between its array and the socket with no other copy."""

    def __init__(self, end: socket.socket) -> None:
        self.socket = end
        self._reader, self._writer = end.makefile("rb"), end.makefile("wb")
        self._calling = threading.Lock()

    def send(self, message: object) -> None:
        try:
            pickle.dump(message, self._writer, protocol=5)
            self._writer.flush()
        except OSError as error:
            raise LinkClosedError(str(error)) from None

    def receive(self) -> Any:
        try:
            return pickle.load(self._reader)
        except (OSError, EOFError, pickle.UnpicklingError) as error:
            raise LinkClosedError(str(error)) from None

    def call(self, name: str, *arguments: object) -> Any:
        """From any thread."""
        with self._calling:
            self.send((name, arguments))
            result, error = self.receive()
        if error is not None:
            raise RuntimeError(error)
        return result

    def answer(self, functions: Mapping[str, Callable[..., object]]) -> None:
        """Until the other process ends."""
        with suppress(LinkClosedError):
            while True:
                # By no name, which would keep a batch while the link is idle.
                self.send(_outcome(functions, *self.receive()))
        self.close()

    def close(self) -> None:
        for part in (self._reader, self._writer, self.socket):
            with suppress(OSError):
                part.close()


def _outcome(
    functions: Mapping[str, Callable[..., object]], name: str, arguments: tuple[object, ...]
) -> tuple[object, str | None]:
    try:
        return functions[name](*arguments), None
    except Exception as error:  # As text, since not every engine's errors can be pickled.
        return None, str(error)
