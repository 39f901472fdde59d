"""What a jail tried to reach from its own network, as the kernel saw it. C and subprocesses count too."""

import contextlib
import os
import struct

from pytest_jail.native import linux
from pytest_jail.native.steps import ANYTHING, Inline, Record, Register, Step, call
from pytest_jail.sandbox import host

_SOCK_RAW, _IPPROTO_TCP, _SOL_SOCKET, _SO_ATTACH_FILTER = 3, 6, 1, 26
_HEADERS = 64
#: Classic BPF that keeps a TCP reset with sequence number 0, which is how a closed port answers.
_REFUSALS_ONLY = (
    (0xB1, 0, 0, 0),  # find the TCP header
    (0x50, 0, 0, 13),  # load its flags
    (0x45, 0, 3, 0x04),  # drop unless RST is among them
    (0x40, 0, 0, 4),  # load its sequence number
    (0x15, 0, 1, 0),  # drop unless it is 0
    (0x06, 0, 0, _HEADERS),
    (0x06, 0, 0, 0),
)


def tap_steps() -> list[Step]:
    """In a jail's init: give back a socket that hears refused connections, if the host allows one."""
    tap, kind = Register(1), _SOCK_RAW | os.O_NONBLOCK
    code = b"".join(struct.pack("HBBI", *it) for it in _REFUSALS_ONLY)
    program = Record((Inline(struct.pack("H6x", len(_REFUSALS_ONLY))), code))
    return [
        call("socket", linux.AF_INET, kind, _IPPROTO_TCP, store=tap, give_back=True, tolerate=ANYTHING),
        call("setsockopt", tap, _SOL_SOCKET, _SO_ATTACH_FILTER, program, 16, tolerate=ANYTHING),
    ]


def refused_ports(tap: int) -> set[int]:
    """The loopback ports that have refused an IPv4 connection since the last call."""
    ports = set()
    for _ in range(1024):
        try:
            packet = os.read(tap, _HEADERS)
        except OSError:
            break
        start = 4 * (packet[0] & 0xF)
        ports.add(int.from_bytes(packet[start : start + 2], "big"))
    return ports


def unroutable_packets(init: int) -> int:
    """How often the jail has tried to reach an address beyond its loopback, a name server's included."""
    count = 0
    with contextlib.suppress(OSError):
        names, values = host.read(f"/proc/{init}/net/snmp").splitlines()[:2]
        count += int(values.split()[names.split().index(b"OutNoRoutes")])
        words = host.read(f"/proc/{init}/net/snmp6").split()
        count += int(words[words.index(b"Ip6OutNoRoutes") + 1])
    return count


def has_served(init: int, port: int) -> bool:
    """Whether the jail's network has a trace of a connection to that port, which lasts for a minute."""
    with contextlib.suppress(OSError):
        return any(b":%04X " % port in host.read(f"/proc/{init}/net/{it}") for it in ("tcp", "tcp6"))
    return False
