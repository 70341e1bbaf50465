"""The examples of real clients, against the default model."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from server.harness import Served

import nextok
from nextok.loading import DEFAULT_MODEL

pytestmark = [pytest.mark.hub, pytest.mark.process]

ROUND_TRIP = r"Called: [Ww]eather Paris\nAnswer: .*sunny"
ALL = rf"Parsed: name='Ada' age=36\n{ROUND_TRIP}.*Embedded: 2 texts in 576 dimensions"


@pytest.fixture(scope="module")
def server():
    server = Served(nextok.load(DEFAULT_MODEL, threads=1), model_name=DEFAULT_MODEL)
    yield server
    server.close()


@pytest.mark.parametrize(
    ("name", "expected"), [("openai_client", ALL), ("langchain_client", ALL), ("agent", ROUND_TRIP)]
)
def test_it_runs(name, expected, server):
    script = Path(__file__).parents[2] / "examples" / f"{name}.py"
    environment = os.environ | {"NO_PROXY": "127.0.0.1", "LANGSMITH_TRACING": "false"}
    command = [sys.executable, script, f"{server.url}/v1"]
    run = subprocess.run(command, capture_output=True, text=True, env=environment)
    assert run.returncode == 0, run.stderr
    assert re.match(expected, run.stdout, re.DOTALL), run.stdout
