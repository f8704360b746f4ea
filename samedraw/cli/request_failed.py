"""How a request of `bench` or `check` fails, over either protocol."""


class RequestFailed(Exception):
    """The message is the cause, as it will be reported."""

    def __init__(self, message: str, http_status: int | None = None) -> None:
        super().__init__(message)
        self.http_status = http_status

    @property
    def refused(self) -> bool:
        """Whether the server will not take the request as it is written."""
        return self.http_status in (400, 422)
