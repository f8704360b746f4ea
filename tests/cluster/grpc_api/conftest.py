from tests.cluster.gateway.harness import address, backend, gateway, listen, make_gateway, relay  # noqa: F401
