"""A TCP relay that can go silent, as a network does: nothing is refused or closed, and nothing arrives."""

import contextlib
import socket
import threading


class Cable:
    """Make it on the network that it is to relay on."""

    def __init__(self, host, port):
        self._listener = socket.create_server((host, 0))
        self._target = (host, port)
        self.port = self._listener.getsockname()[1]
        self._epoch, self._plugged, self._refusing = 0, True, False
        self._sockets = [self._listener]
        threading.Thread(target=self._accept, daemon=True).start()

    def cut(self):
        """Connections that are open now stay dead for good."""
        self._epoch, self._plugged = self._epoch + 1, False

    def refuse(self):
        """The same, but each new connection is closed at once."""
        self.cut()
        self._refusing = True

    def mend(self):
        self._epoch, self._plugged = self._epoch + 1, True

    def close(self):
        for each in self._sockets:
            with contextlib.suppress(OSError):
                each.shutdown(socket.SHUT_RDWR)
            each.close()

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                near, _ = self._listener.accept()
                self._sockets.append(near)
                if self._plugged:
                    self._connect(near)
                elif self._refusing:
                    near.close()

    def _connect(self, near):
        try:
            far = socket.create_connection(self._target)
        except OSError:
            near.close()
            return
        self._sockets.append(far)
        for ends in ((near, far), (far, near)):
            threading.Thread(target=self._relay, args=(*ends, self._epoch), daemon=True).start()

    def _relay(self, source, sink, epoch):
        with contextlib.suppress(OSError):
            while (data := source.recv(1 << 16)) and epoch == self._epoch:
                sink.sendall(data)
            if epoch == self._epoch:
                sink.shutdown(socket.SHUT_WR)
