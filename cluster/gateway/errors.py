"""How a request fails, on any transport."""

from enum import StrEnum

_MAX_MESSAGE_CHARS = 600  # gRPC drops a status whose percent-encoded text passes 8 KiB


class Code(StrEnum):
    """Named as gRPC's status codes are."""

    INVALID_ARGUMENT = "INVALID_ARGUMENT"
    NOT_FOUND = "NOT_FOUND"  # another model
    UNAUTHENTICATED = "UNAUTHENTICATED"
    FAILED_PRECONDITION = "FAILED_PRECONDITION"  # another fingerprint, or a verifier that cannot replay
    RESOURCE_EXHAUSTED = "RESOURCE_EXHAUSTED"
    UNAVAILABLE = "UNAVAILABLE"
    DEADLINE_EXCEEDED = "DEADLINE_EXCEEDED"
    CANCELLED = "CANCELLED"
    INTERNAL = "INTERNAL"


class RequestError(Exception):
    """A request was refused or could not be finished. `field` names the field at fault, if one is."""

    def __init__(self, code: Code, message: str, field: str | None = None) -> None:
        if len(message) > _MAX_MESSAGE_CHARS:
            message = message[:_MAX_MESSAGE_CHARS] + "..."
        self.code = code
        self.message = message.encode(errors="backslashreplace").decode()  # it may quote a lone surrogate
        self.field = field
        super().__init__(code, self.message, field)

    def __str__(self) -> str:
        return self.message


class ContextLengthError(RequestError):
    """The request does not fit the context. Applications look for this one, to shorten a conversation."""


def engine_failure(reason: str | None) -> RequestError:
    """A grammar that fails while it runs is the caller's to mend."""
    reason = reason or "the engine failed"
    return RequestError(Code.INVALID_ARGUMENT if "grammar" in reason else Code.INTERNAL, reason)


def invalid(field: str, problem: str, kind: type[RequestError] = RequestError) -> RequestError:
    """`problem` continues a sentence that starts with the field's name."""
    return kind(Code.INVALID_ARGUMENT, f"{field} {problem}", field)
