"""TCP connections that only the two holders of an invitation can make. Ray delivers it.

What crosses them is pickled, so each end proves itself before the other reads anything more.
"""

import asyncio
import contextlib
import hmac
import secrets
import selectors
import socket
from collections.abc import Generator
from dataclasses import dataclass, field

_SECRET_BYTES = 32
_MOST_STRANGERS = 64  # callers yet to give the secret. One more pushes out the oldest.
_ANSWER_SECONDS = 60  # the listener may be loading, and imports can hold its GIL for long
# A peer that vanishes without a word is given up after half a minute, and firewalls see no idle connection.
_TCP_OPTIONS = {socket.TCP_NODELAY: 1, socket.TCP_KEEPIDLE: 10, socket.TCP_KEEPINTVL: 5, socket.TCP_KEEPCNT: 4}


@dataclass(frozen=True, slots=True)
class Invitation:
    host: str
    port: int
    secret: bytes = field(repr=False)  # the caller's proof
    answer: bytes = field(repr=False)  # the listener's: once it has died, anyone can take its port


def free_port(host: str) -> int:
    with _listen(host) as probe:
        return probe.getsockname()[1]


def invite(host: str) -> tuple[Invitation, Generator[socket.socket, None, None]]:
    """Also gives each caller who knows the secret, as it comes. Closing those closes the port."""
    listener = _listen(host)
    proofs = secrets.token_bytes(_SECRET_BYTES), secrets.token_bytes(_SECRET_BYTES)
    invitation = Invitation(host, listener.getsockname()[1], *proofs)
    return invitation, _invited_callers(listener, invitation)


def call(invitation: Invitation) -> socket.socket:
    connection = socket.create_connection((invitation.host, invitation.port), _ANSWER_SECONDS)
    with contextlib.ExitStack() as on_failure:
        on_failure.enter_context(connection)
        _tune(connection)
        connection.sendall(invitation.secret)
        _check_answer(read_exactly(connection, _SECRET_BYTES), invitation)
        on_failure.pop_all()
    return connection


async def call_async(invitation: Invitation) -> tuple[asyncio.StreamReader, asyncio.StreamWriter]:
    reader, writer = await asyncio.open_connection(invitation.host, invitation.port)
    with contextlib.ExitStack() as on_failure:
        on_failure.callback(writer.transport.abort)
        _tune(writer.get_extra_info("socket"))
        writer.write(invitation.secret)
        async with asyncio.timeout(_ANSWER_SECONDS):
            _check_answer(await reader.readexactly(_SECRET_BYTES), invitation)
        on_failure.pop_all()
    return reader, writer


def read_exactly(connection: socket.socket, length: int) -> bytearray:
    data = bytearray()
    while len(data) < length:
        if not (part := connection.recv(length - len(data))):
            raise ConnectionResetError("the other end has gone")
        data += part
    return data


def _listen(host: str) -> socket.socket:
    return socket.create_server((host, 0), family=socket.AF_INET6 if ":" in host else socket.AF_INET)


def _tune(connection: socket.socket) -> None:
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for option, value in _TCP_OPTIONS.items():
        connection.setsockopt(socket.IPPROTO_TCP, option, value)


def _check_answer(answer: bytes | bytearray, invitation: Invitation) -> None:
    if not hmac.compare_digest(answer, invitation.answer):
        raise ConnectionRefusedError(f"another program answers at {invitation.host}:{invitation.port}")


def _invited_callers(listener: socket.socket, invitation: Invitation) -> Generator[socket.socket, None, None]:
    """All are heard at once, so that one who says nothing, such as a port scanner, holds up nobody."""
    heard: dict[socket.socket, bytes] = {}

    def release(caller: socket.socket) -> socket.socket:
        selector.unregister(caller)
        del heard[caller]
        return caller

    with listener, selectors.DefaultSelector() as selector:
        listener.setblocking(False)
        selector.register(listener, selectors.EVENT_READ)
        try:
            while True:
                ready = {key.fileobj for key, _ in selector.select()}
                for caller in [each for each in heard if each in ready]:
                    try:
                        heard[caller] = _hear(caller, heard[caller], invitation)
                    except OSError:
                        release(caller).close()
                    if len(heard.get(caller, b"")) == _SECRET_BYTES:
                        yield release(caller)
                with contextlib.suppress(BlockingIOError, ConnectionError):
                    caller, _ = listener.accept()
                    if len(heard) == _MOST_STRANGERS:
                        release(next(iter(heard))).close()
                    selector.register(caller, selectors.EVENT_READ)
                    heard[caller] = b""
        finally:
            for caller in heard:
                caller.close()


def _hear(caller: socket.socket, heard: bytes, invitation: Invitation) -> bytes:
    """More of its secret, which is answered once it is whole. Raises OSError if it is wrong."""
    if not (part := caller.recv(_SECRET_BYTES - len(heard))):
        raise ConnectionResetError("the caller has gone")
    if len(heard := heard + part) == _SECRET_BYTES:
        if not hmac.compare_digest(heard, invitation.secret):
            raise ConnectionRefusedError("the secret is wrong")
        _tune(caller)
        caller.sendall(invitation.answer)
    return heard
