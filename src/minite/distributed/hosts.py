"""Whether the ranks can reach each other at the addresses that gloo will choose."""

import ipaddress
import os
import socket
from pathlib import Path
from typing import Any

from minite.support.errors import InputError


def check_addresses(store: Any, rank: int, size: int) -> None:
    """All ranks call it, and all raise if one would listen where the others cannot connect."""
    if len(set(_exchange(store, "network", _network(), rank, size))) == 1:
        return
    name = socket.gethostname()
    is_hidden = not os.environ.get("GLOO_SOCKET_IFNAME") and _means_loopback(name)
    names = _exchange(store, "hidden", name if is_hidden else "", rank, size)
    if hidden := sorted(set(filter(None, names))):
        raise InputError(
            f"the job spans several hosts, but the name of {', '.join(hidden)} resolves to a "
            "loopback address there, or to none, so the others cannot connect. On each host, set "
            "GLOO_SOCKET_IFNAME to the interface that reaches the others, as in "
            "GLOO_SOCKET_IFNAME=eth0. `ip -brief address` lists them."
        )


def _exchange(store: Any, topic: str, own: str, rank: int, size: int) -> list[str]:
    store.set(f"{topic}/{rank}", own)
    return [text.decode() for text in store.multi_get([f"{topic}/{r}" for r in range(size)])]


def _network() -> str:
    """Equal for processes that share a loopback interface, as containers of any names may."""
    try:
        boot = Path("/proc/sys/kernel/random/boot_id").read_text()
        return boot + os.readlink("/proc/self/ns/net")
    except OSError:
        return socket.gethostname()


def _means_loopback(name: str) -> bool:
    """gloo listens on the first address of the host's name, and on loopback if it has none."""
    try:
        first = socket.getaddrinfo(name, None, type=socket.SOCK_STREAM)[0]
    except OSError:
        return True
    return ipaddress.ip_address(first[4][0]).is_loopback
