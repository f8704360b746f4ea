"""Who is asking: their API key, whose cached prefixes they may use, and whose share of the engine they spend."""

import hashlib
import hmac
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from samedraw.contract.errors import Code, RequestError


@dataclass(slots=True)
class Caller:
    """What a transport knows about a call, beside its message."""

    label: str | None = None  # the caller's own request id, which is only logged
    address: str = ""  # from `peer_address`
    key: str = ""  # from `ApiKeys.identify`
    headers: Mapping[str, str] = field(default_factory=dict, repr=False)  # by lower-case name


class ApiKeys:
    def __init__(self, keys: Iterable[str]) -> None:
        self._digests = [_digest(key) for key in keys]

    @property
    def required(self) -> bool:
        return bool(self._digests)

    def identify(self, headers: Mapping[str, str]) -> str:
        """A digest of the call's key, or "" on a server that has none. Not even a key's length shows in the time."""
        if not self._digests:
            return ""
        scheme, _, bearer = headers.get("authorization", "").strip().partition(" ")
        for key in (bearer if scheme.lower() == "bearer" else "", headers.get("x-api-key", "")):
            offered = _digest(key)
            if sum(hmac.compare_digest(offered, known) for known in self._digests):
                return offered
        raise RequestError(Code.UNAUTHENTICATED, "the API key is missing or wrong: send `Authorization: Bearer KEY`")


def peer_address(host: str, port: int | str) -> str:
    """Programs on this machine differ only by their connection."""
    return f"{host}:{port}" if host.removeprefix("::ffff:").startswith("127.") or host == "::1" else host


def cache_scope(caller: Caller, user: str | None, cache_salt: str | None) -> str:
    """A hit shows in `cached_tokens` and in the time, so only requests of equal scope share prefixes."""
    return _name(caller.key, "salt", cache_salt) if cache_salt else _name(caller.key, "user", user or "")


def share_name(caller: Caller, user: str | None) -> str:
    """A proxy's connections say nothing of its callers. Forging its header gains no more than naming a user does."""
    if user:
        return _name(caller.key, "user", user)
    forwarded_for = caller.headers.get("x-forwarded-for", "").partition(",")[0].strip()
    return _name(caller.key, "address", forwarded_for or caller.address)


def _name(key: str, kind: str, text: str) -> str:
    return hashlib.blake2b(f"{key} {kind} {text}".encode(errors="surrogatepass"), digest_size=16).hexdigest()


def _digest(key: str) -> str:
    return hashlib.sha256(key.strip().encode(errors="backslashreplace")).hexdigest()
