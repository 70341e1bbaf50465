"""Compiling a grammar with llguidance, within a limit on the time that it may take.

llguidance bounds each step of matching, but a few patterns can keep its compiler busy for minutes,
and a thread cannot be stopped. So whatever might do that is first tried in a child process.
"""

import json
import os
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple, TypeVar

from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from nextok.decoding.schemas import blame, is_intricate
from nextok.errors import NextokError, Option
from nextok.text.tools import Schema

T = TypeVar("T")

MAX_SECONDS = 0.6  # of a processor, so that a busy machine refuses no more than an idle one
_PLAIN_CHARACTERS = 10_000  # up to here, time that is quadratic in the size does not matter
_LIMITS = LLParserLimits(max_items_in_row=10_000, max_grammar_size=50_000, verbose_errors=False)
_STACK_BYTES = 255 << 20  # only reserved; the most that Windows takes
_stack_lock = threading.Lock()


class Part(NamedTuple):
    """A grammar within the whole, which refers to it as @part_N."""

    option: str
    subject: str  # for a message, after the option's name
    root: str  # the path that stands for a schema's own "#"
    content: Schema | str  # or Lark

    def refusal(self, path: str, reason: str) -> NextokError:
        path = path if path.startswith("#/$defs") else self.root + path[1:]
        place = f" at {path:.200}" * (path != "#")
        message = f"{self.subject} cannot be enforced{place} ({reason}); change it."
        return NextokError(Option(self.option), message)


class _Fault(NamedTuple):
    part: int | None  # None if it lies in no single one
    path: str
    reason: str


def compile_grammar(lark: str, parts: list[Part], vocabulary: LLTokenizer) -> LLMatcher:
    def build() -> LLMatcher | _Fault:
        source = _source(lark, [*map(_in_lark, parts)])
        backend = LLMatcher(vocabulary, source, log_level=0, limits=_LIMITS)
        if not backend.is_error():
            backend.compute_bitmask()  # it builds lexer states that every copy will need
            return backend
        return [_Fault(None, "#", _reason(backend.get_error())), *_faults(lark, parts)][-1]

    task = json.dumps([lark, parts])
    is_plain = len(task) <= _PLAIN_CHARACTERS and not any(map(_may_explode, parts))
    outcome = (None if is_plain else _try_in_child(task)) or _on_deep_stack(build)
    if not isinstance(outcome, _Fault):
        return outcome
    whole = Part(parts[-1].option if parts else "tools", "", "#", "")
    part = parts[outcome.part] if outcome.part is not None else whole
    raise part.refusal(outcome.path, outcome.reason)


def _may_explode(part: Part) -> bool:
    if isinstance(part.content, dict):
        return is_intricate(part.content)
    return part.option != "choices"


def _try_in_child(task: str) -> _Fault | None:
    command = [sys.executable, "-P", "-m", __name__, str(MAX_SECONDS)]
    # It gets this process's modules, and with -P none from the working folder.
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))}
    child = subprocess.run(command, input=task.encode(), capture_output=True, env=environment)
    if not child.stdout:
        raise RuntimeError(f"The grammar's compiler did not start: {child.stderr[-500:]!r}")
    verdict = json.loads(child.stdout.splitlines()[-1])
    return verdict and _Fault(*verdict)


def _child(seconds: float) -> None:
    """Each line that it prints is a better verdict, and the last before its end counts."""

    def watch(limit: float) -> None:
        while time.process_time() < limit:
            time.sleep(0.01)
        os._exit(1)

    def judge() -> None:
        fault = None
        for fault in _faults(lark, [Part(*each) for each in parts]):
            print(json.dumps(fault), flush=True)
        print(json.dumps(fault), flush=True)

    lark, parts = json.loads(sys.stdin.buffer.read())
    print(json.dumps(_Fault(None, "#", "it is too complex to compile")), flush=True)
    threading.Thread(target=watch, args=[time.process_time() + seconds], daemon=True).start()
    _on_deep_stack(judge)


def _faults(lark: str, parts: list[Part]) -> Iterator[_Fault]:
    """Nothing for a good grammar, or else its fault, ever more exactly."""

    def error_of(content: Schema | str) -> str:
        return _error("start: @part_0", [content])

    contents = []
    for index, part in enumerate(parts):
        try:
            contents.append(_in_lark(part))
        except Exception as error:  # the converter raises nothing more particular
            reason = f"it has no Lark rule named start, and is not GBNF: {_reason(str(error))}"
            yield _Fault(index, "#", reason)
            return
    if not (reason := _error(lark, contents)):
        return
    yield _Fault(None, "#", reason)
    for index, content in enumerate(contents):
        if len(parts) == 1 or error_of(content) == reason:
            yield _Fault(index, "#", reason)
            if isinstance(content, dict):
                yield _Fault(index, blame(content, reason, error_of), reason)
            return


def _error(lark: str, contents: list[Schema | str]) -> str:
    return _reason(LLMatcher.validate_grammar(_source(lark, contents), limits=_LIMITS))


def _source(lark: str, contents: list[Schema | str]) -> str:
    # Left to itself, llguidance would allow forced text in one tokenization only.
    main = {"lark_grammar": f'%llguidance {{"no_forcing": true}}\n{lark}'}
    named = [
        {"name": f"part_{index}", "json_schema" if isinstance(each, dict) else "lark_grammar": each}
        for index, each in enumerate(contents)
    ]
    return json.dumps({"grammars": [main, *named]})


def _in_lark(part: Part) -> Schema | str:
    if part.option != "grammar":
        return part.content
    from llguidance.gbnf_to_lark import any_to_lark

    return any_to_lark(str(part.content))


def _reason(error: str) -> str:
    """llguidance's message, less the excerpts, and less advice that only it can take."""
    if error.startswith("oneOf"):
        return "its branches may overlap; use anyOf"
    lines = [line for line in error.split("\n") if line[:1].strip()] or [""]
    causes = [line for line in lines[1:] if line.startswith("error: ")]
    return f"{causes[0].removeprefix('error: ') if causes else lines[0]:.200}"


def _on_deep_stack(work: Callable[[], T]) -> T:
    """llguidance recurses along references, and a few thousand in a chain would end the process."""
    with ThreadPoolExecutor(1) as thread:
        with _stack_lock:
            usual = threading.stack_size(_STACK_BYTES)
            try:
                result = thread.submit(work)
            finally:
                threading.stack_size(usual)
        return result.result()


if __name__ == "__main__":
    _child(float(sys.argv[1]))
