"""`pytorch_model.bin`, read without torch: a pickle of views into storages of raw numbers.

Since PyTorch 1.6 these are members of a zip archive. Before, they followed one another.
"""

import io
import math
import pickletools
import struct
import zipfile
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

from nextok.checkpoints.files import damaged, open_file, truncated
from nextok.checkpoints.tensors import DType, StoredTensors, Tensor, Unsupported, as_sizes
from nextok.errors import NextokError
from nextok.spec import Shape

_ZIP_MAGIC = b"PK\x03\x04"
_ZIP_HEADER = struct.Struct("<26xHH")  # ends with the lengths of the two fields that follow it
_LEGACY_MAGIC = 0x1950A86A20F9469CFC6C
_DTYPES: dict[str, DType] = {"Float": "float32", "Half": "float16", "BFloat16": "bfloat16"}
_ITEM_BYTES = {
    "Double": 8,
    "Float": 4,
    "Half": 2,
    "BFloat16": 2,
    "Long": 8,
    "Int": 4,
    "Short": 2,
    "Char": 1,
    "Byte": 1,
    "Bool": 1,
}


@dataclass(frozen=True)
class _Storage:
    key: str
    kind: str  # a key of _ITEM_BYTES


@dataclass(frozen=True)
class _View:
    storage: _Storage
    start: int  # in elements
    shape: Shape
    strides: Shape


_Extents = dict[str, tuple[int, int]]  # each storage's offset in the file and its size, in bytes


def read_torch(path: Path) -> StoredTensors:
    with open_file(path) as file:
        zipped = file.read(len(_ZIP_MAGIC)) == _ZIP_MAGIC
        try:
            if zipped and not zipfile.is_zipfile(file):  # an archive's directory comes last
                raise truncated(path)
            file.seek(0)
            views, extents = _read_zip(file) if zipped else _read_legacy(file)
            if any(offset + size > path.stat().st_size for offset, size in extents.values()):
                raise truncated(path)
            return {name: _tensor(path, view, extents) for name, view in views.items()}
        except _ForbiddenName as error:
            raise NextokError(
                f"{path} asks for {error.args[0]!r}, and nextok never runs code from a "
                "checkpoint; save the weights alone, as safetensors."
            ) from error
        except (
            *(ValueError, TypeError, LookupError, MemoryError, NotImplementedError),
            *(OverflowError, struct.error, zipfile.BadZipFile),
        ) as error:
            if not zipped and not file.read(1):
                raise truncated(path) from error
            raise damaged(path, f"it is not a PyTorch file of weights: {error}") from error


def _tensor(path: Path, view: _View, extents: _Extents) -> Tensor | Unsupported:
    kind = view.storage.kind
    if kind not in _DTYPES:
        return Unsupported(kind)
    offset, size = extents[view.storage.key]
    start = offset + view.start * _ITEM_BYTES[kind]
    tensor = Tensor(path, start, _DTYPES[kind], view.shape, view.strides)
    if (view.start + tensor.span) * _ITEM_BYTES[kind] > size:
        raise ValueError("a tensor reaches beyond its storage")
    if math.prod(tensor.shape) > tensor.span:  # a few bytes could otherwise claim any size
        return Unsupported("a view that repeats its elements")
    return tensor


def _read_zip(file: IO[bytes]) -> tuple[dict[str, _View], _Extents]:
    members: _Extents = {}
    with zipfile.ZipFile(file) as archive:
        for member in archive.infolist():
            if member.compress_type != zipfile.ZIP_STORED:
                raise ValueError("its members are compressed")
            file.seek(member.header_offset)
            skipped = _ZIP_HEADER.size + sum(_ZIP_HEADER.unpack(file.read(_ZIP_HEADER.size)))
            name = member.filename.partition("/")[2]
            members[name] = member.header_offset + skipped, member.file_size

    def content(name: str) -> bytes:
        offset, size = members[name]
        file.seek(offset)
        return file.read(size)

    if "byteorder" in members and content("byteorder") != b"little":
        raise ValueError("its numbers are big-endian")
    views = _state_dict(io.BytesIO(content("data.pkl")), {})
    return views, {name.removeprefix("data/"): extent for name, extent in members.items()}


def _read_legacy(file: IO[bytes]) -> tuple[dict[str, _View], _Extents]:
    storages: dict[str, _Storage] = {}
    if _unpickle(file, storages) != _LEGACY_MAGIC:
        raise ValueError("it does not begin as one")
    _version, _system = _unpickle(file, storages), _unpickle(file, storages)
    views = _state_dict(file, storages)
    extents: _Extents = {}
    for key in _string_keyed((key, None) for key in _unpickle(file, storages)):
        [count] = as_sizes(struct.unpack("<q", file.read(8)))
        size = count * _ITEM_BYTES[storages[key].kind]
        extents[key] = file.tell(), size
        file.seek(size, io.SEEK_CUR)
    return views, extents


def _state_dict(file: IO[bytes], storages: dict[str, _Storage]) -> dict[str, _View]:
    views = _unpickle(file, storages)
    if not isinstance(views, dict) or not all(isinstance(view, _View) for view in views.values()):
        raise ValueError("it holds more than a dictionary of tensors")
    return views


def _storage(reference: Any, storages: dict[str, _Storage]) -> _Storage:
    match reference:
        case ("storage", str(kind), str(key), _, _, *view) if view in ([], [None]):
            return storages.setdefault(key, _Storage(key, kind))
    raise ValueError("a storage is of an unknown form")


def _string_keyed(pairs: Iterable[tuple[Any, Any]] = ()) -> dict[str, Any]:
    result = {}
    for key, value in pairs:
        if not isinstance(key, str):
            raise TypeError("a key is not a string")
        result[key] = value
    return result


def _view(storage: object, start: object, shape: object, strides: object, *_: object) -> _View:
    if not isinstance(storage, _Storage):
        raise TypeError("a tensor has no storage")
    return _View(storage, as_sizes([start])[0], as_sizes(shape), as_sizes(strides))


def _view_with_attributes(rebuild: object, _type: object, arguments: Any, _state: object) -> _View:
    if rebuild is not _view:
        raise TypeError("a tensor is of an unknown form")
    return _view(*arguments)


# The stand-in for each "module.name" that a pickle may ask for.
_ALLOWED = {
    "collections.OrderedDict": _string_keyed,
    "torch._utils._rebuild_tensor": _view,
    "torch._utils._rebuild_tensor_v2": _view,
    "torch._utils._rebuild_parameter": lambda view, *_: view,
    "torch._utils._rebuild_parameter_with_state": lambda view, *_: view,
    "torch._tensor._rebuild_from_type_v2": _view_with_attributes,
    "torch.Tensor": None,
    **{f"torch.{kind}Storage": kind for kind in _ITEM_BYTES},
}
_LITERALS = {
    *("BININT", "BININT1", "BININT2", "LONG1", "BINFLOAT"),
    *("BINUNICODE", "SHORT_BINUNICODE", "BINSTRING", "SHORT_BINSTRING"),
}
_CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False, "EMPTY_TUPLE": ()}


class _ForbiddenName(Exception):
    """The pickle asks for a class or function that is not allowed."""


def _unpickle(file: IO[bytes], storages: dict[str, _Storage]) -> Any:
    """The next pickle in `file`, with nothing imported or run. Its storages go into `storages`.

    Overriding `pickle.Unpickler.find_class` stops code from running, but a few crafted bytes can
    still exhaust memory (a huge memo index) or the C stack (a deeply nested key). Here they cannot.
    A malformed pickle raises ValueError, TypeError or LookupError.
    """
    stack: list[Any] = []
    marks: list[int] = []
    memo: dict[int, Any] = {}

    def take(start: int) -> list[Any]:
        items, stack[start:] = stack[start:], []
        return items

    argument: Any
    for opcode, argument, _ in pickletools.genops(file):
        match name := opcode.name:
            case _ if name in _LITERALS:
                stack.append(argument)
            case _ if name in _CONSTANTS:
                stack.append(_CONSTANTS[name])
            case "EMPTY_LIST" | "EMPTY_DICT":
                stack.append([] if name == "EMPTY_LIST" else {})
            case "MARK":
                marks.append(len(stack))
            case "TUPLE" | "TUPLE1" | "TUPLE2" | "TUPLE3":
                stack.append(tuple(take(marks.pop() if name == "TUPLE" else -int(name[-1]))))
            case "APPEND" | "APPENDS":
                items = take(-1 if name == "APPEND" else marks.pop())
                list.extend(stack[-1], items)
            case "SETITEM" | "SETITEMS":
                items = take(-2 if name == "SETITEM" else marks.pop())
                dict.update(stack[-1], _string_keyed(zip(items[::2], items[1::2], strict=True)))
            case "BINPUT" | "LONG_BINPUT" | "MEMOIZE":
                memo[len(memo) if name == "MEMOIZE" else argument] = stack[-1]
            case "BINGET" | "LONG_BINGET":
                stack.append(memo[argument])
            case "GLOBAL" | "STACK_GLOBAL":
                wanted = ".".join(argument.split(" ") if name == "GLOBAL" else take(-2))
                if wanted not in _ALLOWED:
                    raise _ForbiddenName(wanted)
                stack.append(_ALLOWED[wanted])
            case "REDUCE":
                function, arguments = take(-2)
                stack.append(function(*arguments))
            case "BINPERSID":
                stack.append(_storage(stack.pop(), storages))
            case "BUILD":  # attributes, such as a state dict's version numbers
                stack.pop()
            case "PROTO" | "FRAME" | "STOP":
                pass
            case _:
                raise ValueError(f"saved weights have no use for the pickle instruction {name}")
    return stack.pop()
