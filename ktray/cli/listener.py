"""Where `ktray serve` listens, and whether with TLS."""

import os
import socket
import ssl
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ktray.errors import KtrayError


@dataclass(frozen=True)
class Listener:
    host: str
    port: int
    certificate: Path | None = None
    private_key: Path | None = None

    @property
    def url(self) -> str:
        host = f"[{self.host}]" if ":" in self.host else self.host
        return f"{'https' if self.certificate else 'http'}://{host}:{self.port}"

    def http_options(self) -> dict[str, Any]:
        """For Serve, whose proxy has another working folder."""
        files = {"ssl_certfile": self.certificate, "ssl_keyfile": self.private_key}
        paths = {name: file and str(file.expanduser().absolute()) for name, file in files.items()}
        return {"host": self.host, "port": self.port, **paths}

    def check_tls(self) -> None:
        if bool(self.certificate) != bool(self.private_key):
            raise KtrayError("TLS needs both --ssl-certfile and --ssl-keyfile")
        if self.certificate and self.private_key:
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            try:  # with no password given, OpenSSL would ask for one on the terminal
                context.load_cert_chain(self.certificate.expanduser(), self.private_key.expanduser(), password="")
            except OSError as error:
                raise KtrayError(
                    f"cannot use --ssl-certfile {self.certificate} with --ssl-keyfile {self.private_key} "
                    f"({error.strerror}); they must be a PEM certificate and its unencrypted key"
                ) from None

    def check_port(self) -> None:
        host, port = self.host, self.port
        try:
            socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET).close()
        except OSError as error:
            reason = os.strerror(error.errno) if error.errno and error.errno > 0 else "unknown address"
            raise KtrayError(f"cannot listen on {host}:{port} ({reason}); choose another --host or --port") from None
