"""Keeps two deployments on one host from pinning threads to the same core, whichever cluster or user they belong to.

A claim is a socket with a name in Linux's abstract namespace: it needs no file, and it ends with its process.
"""

import errno
import socket
from collections.abc import Iterable


class CoreClaims:
    def __init__(self, scope: str = "ktray") -> None:
        self._scope = scope
        self._sockets: list[socket.socket] = []

    def taken(self, cpus: Iterable[int]) -> frozenset[int]:
        def is_taken(cpu: int) -> bool:
            with _socket() as probe:
                return probe.connect_ex(self._name(cpu)) == 0

        return frozenset(filter(is_taken, cpus))

    def claim(self, cpus: Iterable[int]) -> bool:
        """All of them or none, in place of earlier claims."""
        self.release()
        try:
            for cpu in sorted(cpus):
                self._sockets.append(_socket())
                self._sockets[-1].bind(self._name(cpu))
        except OSError as error:
            self.release()
            return error.errno != errno.EADDRINUSE  # where nobody can claim, all may run
        return True

    def release(self) -> None:
        while self._sockets:
            self._sockets.pop().close()

    def _name(self, cpu: int) -> str:
        return f"\0{self._scope}/cpu/{cpu}"


def _socket() -> socket.socket:
    return socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
