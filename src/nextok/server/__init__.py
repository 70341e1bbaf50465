"""`nextok serve`: a model behind OpenAI's API, with metrics and a playground.

`launcher` runs uvicorn. A request passes `middleware` to its route in `app`. There a handler from
`completions`, `chat` or `responses` validates it and makes a task of each prompt; what they share
is in `protocol` and `serving`. `async_runtime` steps the scheduler and collects each task's new
text, and the handler formats that. `embeddings` needs no scheduler.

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
