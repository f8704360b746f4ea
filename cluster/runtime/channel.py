"""The socket between the gateway and one worker.

Ray places, starts and kills workers, but a Ray call for each step would cost about 2 ms of CPU time, half
of it beside the step loop. So requests and tokens cross a plain TCP connection, as pickles. It opens once.
"""

import asyncio
import contextlib
import dataclasses
import operator
import pickle
import select
import struct
import threading
from enum import Enum, auto
from typing import Any

from samedraw.cluster.runtime.invitations import Invitation, call_async, invite, read_exactly
from samedraw.workers.protocol import SequenceUpdate

_LENGTH = struct.Struct("<Q")

# Tuples pickle several times faster than dataclasses.
update_as_row = operator.attrgetter(*(field.name for field in dataclasses.fields(SequenceUpdate)))


class Message(Enum):
    """Each is sent with the payload named beside it."""

    # To a worker.
    ADD = auto()  # list[SequenceRequest]
    ABORT = auto()  # list of sequence ids
    # From a worker.
    READY = auto()  # EngineInfo
    TAKEN = auto()  # the oldest ADD not yet answered has reached the engine
    STEP = auto()  # (rows of SequenceUpdate, EngineStats)
    HEARTBEAT = auto()
    OUTPUT = auto()  # text for the operator's standard error
    FAILED = auto()  # one line that says why


def _frame(message: Message, payload: Any) -> bytes:
    body = pickle.dumps((message, payload), pickle.HIGHEST_PROTOCOL)
    return _LENGTH.pack(len(body)) + body


class WorkerChannel:
    """The worker's end. Any thread may send. A gateway that has gone shows as OSError."""

    def __init__(self, host: str) -> None:
        self.invitation, self._callers = invite(host)
        self._sending = threading.RLock()
        self._poller = select.poll()

    def accept(self) -> None:
        with contextlib.closing(self._callers):
            self._socket = next(self._callers)
        self._poller.register(self._socket, select.POLLIN)

    def send(self, message: Message, payload: Any = None) -> None:
        frame = _frame(message, payload)
        with self._sending:
            self._socket.sendall(frame)

    def has_message(self, wait_seconds: float = 0) -> bool:
        return bool(self._poller.poll(wait_seconds * 1000))

    def receive(self) -> tuple[Message, Any]:
        (length,) = _LENGTH.unpack(read_exactly(self._socket, _LENGTH.size))
        return pickle.loads(read_exactly(self._socket, length))

    def close(self) -> None:
        self._socket.close()


class GatewayChannel:
    """The gateway's end. Sending never blocks."""

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader = reader
        self._writer = writer

    @classmethod
    async def connect(cls, invitation: Invitation) -> "GatewayChannel":
        return cls(*await call_async(invitation))

    def send(self, message: Message, payload: Any) -> None:
        if not self._writer.is_closing():  # the reader is about to report it
            self._writer.write(_frame(message, payload))

    async def receive(self) -> tuple[Message, Any]:
        """Raises EOFError or OSError when the worker has gone."""
        (length,) = _LENGTH.unpack(await self._reader.readexactly(_LENGTH.size))
        return pickle.loads(await self._reader.readexactly(length))

    def close(self) -> None:
        self._writer.transport.abort()
