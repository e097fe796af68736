"""Where the server may listen."""

import ipaddress
import socket

from minite.support.errors import InputError


def is_loopback(host: str) -> bool:
    try:
        return host == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


def listen(host: str, port: int, has_key: bool) -> socket.socket:
    if not (has_key or is_loopback(host)):
        raise InputError(
            f"--host {host!r} would let other machines in: give --api-key too, or use 127.0.0.1"
        )
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family, backlog=2048)
    except OSError as error:
        raise InputError(
            f"cannot listen on {host} port {port}: {error.strerror}. Change --host or --port."
        ) from None
    # Connections inherit this. Without it a small reply waits for the client's delayed ACK.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener
