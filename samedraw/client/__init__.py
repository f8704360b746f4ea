"""The Python client, which imports neither torch nor Ray. Private: `samedraw` exports its names."""

from samedraw.client._async import AsyncClient
from samedraw.client._options import Options, Prompt
from samedraw.client._sync import Client
from samedraw.cluster.gateway.errors import RequestError
from samedraw.cluster.gateway.reply import Choice, ModelInfo, Reply, Usage, Verdict

__all__ = [
    "AsyncClient",
    "Choice",
    "Client",
    "ModelInfo",
    "Options",
    "Prompt",
    "Reply",
    "RequestError",
    "Usage",
    "Verdict",
]
