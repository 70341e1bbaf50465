"""Errors and notices name flags, and only flags that exist."""

import ast
import re
from dataclasses import fields
from functools import cache
from pathlib import Path

import pytest

import nextok
from nextok.cli.main import COMMANDS, open_command
from nextok.cli.messages import complain, showing_notices, spelled
from nextok.decoding.params import DecodingParams
from nextok.errors import NextokError, Option, notices
from nextok.scoring.scorer import ScoreParams

SOURCE = Path(nextok.__file__).parent


@pytest.mark.parametrize(
    ("option", "in_python", "as_flag"),
    [
        (Option("top_p"), "top_p", "--top-p"),
        (Option("from_model"), "from_model", "--from"),
        (Option("truncate", True), "truncate=True", "--truncate"),
        (Option("do_sample", False), "do_sample=False", "--no-do-sample"),
        (Option("num_beams", 1), "num_beams=1", "--num-beams 1"),
        (Option("top_k", 0), "top_k=0", "--top-k 0"),
        (Option("precision", "int8"), 'precision="int8"', "--precision int8"),
        (Option("out", "my model"), 'out="my model"', "--out 'my model'"),
    ],
)
def test_each_surface_spells_an_option_its_own_way(option, in_python, as_flag, capsys, caplog):
    error = NextokError("use ", option, ".").prefixed("top_k must be 100%: ")
    with showing_notices():
        complain(error)
        notices.warning("%s", error)
        notices.warning("top_k must be %d%%: use %s.", 100, option)
    assert capsys.readouterr().err == f"nextok: top_k must be 100%: use {as_flag}.\n" * 3
    assert caplog.messages == [str(error)] * 2 == [f"top_k must be 100%: use {in_python}."] * 2


@cache
def all_flags():
    return {flag for name in COMMANDS for flag in open_command(name)[1].flags}


def named_options(call):
    """What a call of Option, or of a check, names with a literal."""
    callee = getattr(call.func, "func", call.func)  # a check may be made on the spot
    function = ast.unparse(callee).removeprefix("checks.")
    is_check = function in ("refuse", "flag") or callee is not call.func
    at = 0 if function == "Option" or is_check else 1 if function == "optional" else len(call.args)
    name, value, *_ = [getattr(each, "value", None) for each in call.args[at:]] + [None, None]
    if isinstance(name, str) and name.isidentifier() and name.islower():
        yield Option(name, value if function == "Option" and isinstance(value, bool) else None)


def test_every_option_that_a_message_can_carry_is_a_flag():
    options = {
        option
        for path in SOURCE.rglob("*.py")
        if path.parent.name != "server"  # which names the fields of a request
        for node in ast.walk(ast.parse(path.read_bytes()))
        if isinstance(node, ast.Call)
        for option in named_options(node)
    }
    assert {Option("precision"), Option("eos"), Option("window")} <= options
    options |= {Option(f.name) for params in (DecodingParams, ScoreParams) for f in fields(params)}
    only_in_python = {"logits_processor", "logits"}  # the second is of `distribution`
    assert {each.name for each in options if spelled(each) not in all_flags()} == only_in_python


def written_flags():
    """Each --flag in a string of the source, other than a docstring, and its module."""
    for path in SOURCE.rglob("*.py"):
        nodes = list(ast.walk(ast.parse(path.read_bytes())))
        docstrings = {node.value for node in nodes if isinstance(node, ast.Expr)}
        for node in nodes:
            if isinstance(node, ast.Constant) and node not in docstrings:
                for flag in re.findall(r"(?<![\w-])--[a-z][\w-]*", str(node.value)):
                    yield flag, path.relative_to(SOURCE).with_suffix("").as_posix()


def test_every_flag_that_a_message_writes_out_exists():
    unknown = {flag for flag, _ in written_flags()} - all_flags()
    assert unknown == {"--help", "--version", "--text"}  # the last is of IRSTLM's compile-lm


def test_what_python_can_call_writes_out_no_flag():
    modules = {module for flag, module in written_flags() if flag != "--text"}
    for_commands = {module for module in modules if module.startswith(("cli/", "server/"))}
    assert modules - for_commands == {"files/output", "files/writing"}


@pytest.mark.parametrize(
    "words", ["generate -", "score -", "chat", "chat -", "predict -", "explain -"]
)
def test_only_a_command_that_takes_an_encoding_asks_for_one(cli, words):
    command, *rest = words.split()
    refusal = cli(command, *rest, stdin="北京北京".encode() + b"\xff\n").refusal
    assert "is not valid UTF-8" in refusal
    assert ("--encoding" in refusal) == ("--encoding" in open_command(command)[1].flags)
