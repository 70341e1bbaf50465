"""`nextok serve`: a model behind OpenAI's API, with metrics and a playground.

`launcher` runs uvicorn. A request passes `middleware` to its route in `app`. There a handler from
`serving` validates it with a model from `protocol` and makes a task of each prompt. `async_runtime`
steps the scheduler and collects each task's new text, and the handler formats that.

This file imports none of them, so that `--help` can show these defaults without the serve extra.
"""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class ServerConfig:
    model_name: str  # as clients know it
    host: str = "127.0.0.1"
    is_loopback: bool = True
    api_key: str | None = field(default=None, repr=False)
    max_requests: int = 256  # running or waiting
    cache_bytes: int = 2048 << 20
