"""A server's sockets. They are opened before any worker starts, so a taken port fails at once."""

import socket
import ssl
from dataclasses import replace

from fusion_backend.errors import FusionError
from fusion_backend.serving.settings import Address

BACKLOG = 2048


class Ports:
    """A socket for each worker, among which the kernel deals connections.

    With one socket for all, the first worker to wake would take a client's whole pool.
    """

    def __init__(self, address: Address, workers: int) -> None:
        _check_certificate(address)
        self.http = _bind(address, address.port, workers)
        for each in self.http:
            each.listen(BACKLOG)
            each.setblocking(False)
        # gRPC opens its own sockets. This one never listens, and only keeps the port for them.
        self._held = [] if address.grpc_port is None else _bind(address, address.grpc_port, 1)
        host, port = self.http[0].getsockname()[:2]
        grpc_port = self._held[0].getsockname()[1] if self._held else None
        self.address = replace(address, host=host, port=port, grpc_port=grpc_port)

    def close(self, keep_http: bool = False) -> None:
        for each in self._held if keep_http else (*self.http, *self._held):
            each.close()


def _bind(address: Address, port: int, count: int) -> list[socket.socket]:
    def bound(place: tuple[object, ...], is_shared: bool) -> socket.socket:
        made = socket.socket(family, socket.SOCK_STREAM, socket.IPPROTO_TCP)
        made.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        made.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, is_shared)
        try:
            made.bind(place)
        except OSError:
            made.close()
            raise
        return made

    try:
        places = socket.getaddrinfo(address.host, port, type=socket.SOCK_STREAM)
        family, *_, place = min(places, key=lambda found: found[0] != socket.AF_INET)
        # A shared socket would join another server's without a word, and take half its requests.
        with bound(place, is_shared=False) as probe:
            place = probe.getsockname()
        return [bound(place, is_shared=True) for _ in range(count)]
    except (OSError, UnicodeError) as error:
        cause = getattr(error, "strerror", error)
        raise FusionError(f"cannot listen on {address.with_port(port)}: {cause}") from None


def _check_certificate(address: Address) -> None:
    if address.tls_cert is None:
        return
    try:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(address.tls_cert, address.tls_key, password="")
    except OSError as error:
        raise FusionError(
            f"{address.tls_cert} and {address.tls_key} must be a certificate and its key, "
            f"in PEM and with no password: {error}"
        ) from None
