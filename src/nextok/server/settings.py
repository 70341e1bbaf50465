"""What the person who starts a server decides."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Settings:
    name: str  # of the model, as clients are told it
    host: str = "127.0.0.1"
    is_loopback: bool = True
    api_key: str | None = field(default=None, repr=False)
    max_requests: int = 256  # running or waiting
    cache_bytes: int = 2048 << 20
