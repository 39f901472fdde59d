"""What runs in a zygote. Requests come on descriptor 0, from its owner and never from a jail."""

import _socket
import gc
import marshal
import os
import select
import struct
import sys
from typing import NoReturn

from pytest_jail.native.steps import MOST_RECEIVED
from pytest_jail.sandbox import forking


def serve(entry: str, own_paths: int) -> NoReturn:
    """``sys.path`` past ``own_paths`` is there only to find this package."""
    name, _, function = entry.partition(":")
    payload = getattr(__import__(name, fromlist=[function]), function)
    del sys.path[own_paths:], sys.argv[1:]
    os.chdir("/")
    socket = _socket.socket(fileno=os.dup(0))
    waiter = select.poll()
    waiter.register(socket, select.POLLIN)
    waiter.register(os.pidfd_open(os.getppid()), select.POLLIN)
    gc.freeze()
    while [fd for fd, _ in waiter.poll()] == [socket.fileno()]:
        header, rights, _, _ = socket.recvmsg(4, _socket.CMSG_SPACE(4 * MOST_RECEIVED))
        if not header:
            break
        request = socket.recv(int.from_bytes(header, "little"), _socket.MSG_WAITALL)
        namespaces, code, env, foreign, count = marshal.loads(request)
        pidfd, *fds = struct.unpack(f"{len(rights[0][2]) // 4}i", rights[0][2])
        try:
            pid = forking.fork(pidfd, namespaces, (*fds, None)[count], fds[:count], code, env, foreign)
        except OSError as error:
            pid = -(error.errno or 1)
        if pid == 0:
            try:
                payload()
                os._exit(0)
            except BaseException:
                sys.excepthook(*sys.exc_info())
            finally:
                os._exit(1)
        for fd in (pidfd, *fds):
            os.close(fd)
        socket.send(pid.to_bytes(4, "little", signed=True))
    os._exit(0)
