"""A loopback TCP proxy that stands for a bad network between Messenger and a test's server."""

import socket
import struct
import threading
from contextlib import suppress
from urllib.parse import urlsplit

from support.servers import free_ports

_DEFAULT_PORTS = {"amqp": 5672, "redis": 6379, "postgresql": 5432, "mysql": 3306}
_RESET_ON_CLOSE = struct.pack("ii", 1, 0)


class _Connection:
    def __init__(self, client, server, is_fatal):
        """With no server, it is swallowed from the start."""
        self._is_fatal = is_fatal
        self.is_swallowed = server is None
        self._sockets = [client, server] if server else [client]
        for source, sink in zip(self._sockets, reversed(self._sockets), strict=True):
            source.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            threading.Thread(target=self._pump, args=(source, sink), daemon=True).start()

    def cut(self):
        for each in self._sockets:
            with suppress(OSError):
                each.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, _RESET_ON_CLOSE)
            _shut(each)

    def _pump(self, source, sink):
        with source, suppress(OSError):
            while data := source.recv(1 << 18):
                if self._is_fatal(data):
                    self.is_swallowed = True
                if not self.is_swallowed:
                    sink.sendall(data)
        if not self.is_swallowed:  # Or not even the hanging up gets through.
            _shut(sink)


def _shut(a_socket):
    with suppress(OSError):
        a_socket.shutdown(socket.SHUT_RDWR)


class Proxy:
    """`dsn` is the given DSN, by way of the proxy."""

    def __init__(self, dsn):
        url = urlsplit(dsn)
        [self.port] = free_ports(1)
        login, at, _ = url.netloc.rpartition("@")
        self.dsn = dsn.replace(url.netloc, f"{login}{at}127.0.0.1:{self.port}", 1)
        self._server = (url.hostname, url.port or _DEFAULT_PORTS[url.scheme.rpartition("+")[2]])
        self.swallow_from = None
        """A connection is swallowed from the moment that it carries these bytes."""
        self._connections = []
        self._listener = None
        self.restore()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.refuse()

    @property
    def accepted(self):
        """How many connections have been made since the last cut."""
        return len(self._connections)

    def cut(self):
        """Drop every connection, at both ends. New ones are not affected."""
        while self._connections:
            self._connections.pop().cut()

    def refuse(self):
        """Drop every connection, and refuse new ones until `restore`."""
        if listener := self._listener:
            self._listener = None
            _shut(listener)
            self._accepting.join()
        self.cut()

    def swallow(self):
        """Pass nothing on and close nothing: for good on open connections, and on any that are
        made before `restore`."""
        self._is_swallowing = True
        for connection in list(self._connections):
            connection.is_swallowed = True

    def restore(self):
        self._is_swallowing = False
        if self._listener is None:
            self._listener = listener = socket.create_server(("127.0.0.1", self.port))
            self._accepting = threading.Thread(target=self._accept, args=(listener,), daemon=True)
            self._accepting.start()

    def _accept(self, listener):
        with listener:
            while listener is self._listener:
                with suppress(OSError):
                    self._connect(listener.accept()[0])

    def _connect(self, client):
        try:
            server = None if self._is_swallowing else socket.create_connection(self._server)
        except OSError:
            client.close()
        else:
            self._connections.append(_Connection(client, server, self._is_fatal))

    def _is_fatal(self, data):
        return self.swallow_from is not None and self.swallow_from in data
