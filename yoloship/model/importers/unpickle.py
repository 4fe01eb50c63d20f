"""Read a pickle into plain data and inert records.

Nothing is ever imported or called: the opcodes, parsed by `pickletools`, only move values on a
stack. `pickle.Unpickler` with an allow-list would also keep code from running, but a few bytes
can still make it allocate gigabytes for its memo, or hash a nested tuple for ever.
"""

import pickletools
from collections.abc import Callable
from dataclasses import dataclass
from typing import IO, Any

from yoloship.errors import ModelError

MAX_OPCODES = 2_000_000  # a mid-run yolov7-e6e checkpoint has well under a million

_LITERALS = {
    *("INT", "BININT", "BININT1", "BININT2", "LONG", "LONG1", "FLOAT", "BINFLOAT"),
    *("UNICODE", "BINUNICODE", "SHORT_BINUNICODE", "BINSTRING", "SHORT_BINSTRING"),
    *("BINBYTES", "SHORT_BINBYTES", "NONE"),
}
_CONSTANTS = {"NEWTRUE": True, "NEWFALSE": False, "EMPTY_TUPLE": ()}
_TUPLE_SIZES = {"TUPLE1": 1, "TUPLE2": 2, "TUPLE3": 3}


@dataclass(frozen=True)
class Global:
    """A class or function that the pickle names."""

    name: str  # dotted


@dataclass(eq=False, repr=False)
class Record:
    """An object that the pickle would have made by calling `name`."""

    name: str
    arguments: tuple[Any, ...]
    state: Any = None


def unpickle(
    file: IO[bytes], admit: Callable[[str], None], note_id: Callable[[object], None] | None = None
) -> Any:
    """Read one pickle. `admit` sees each dotted name and may raise; `note_id` each persistent id.

    Ordered dicts become dicts, sets lists, and a persistent id stays the tuple that it is.
    """
    stack: list[Any] = []
    below_marks: list[list[Any]] = []
    memo: dict[object, Any] = {}

    def pop(count: int | None = None) -> list[Any]:
        """The top `count` values, or all since the last mark."""
        nonlocal stack
        if count is not None:
            return [stack.pop() for _ in range(count)][::-1]
        values, stack = stack, below_marks.pop()
        return values

    def push(value: object) -> None:
        stack.append(value)

    try:
        for count, (opcode, argument, _) in enumerate(pickletools.genops(file)):
            if count > MAX_OPCODES:
                raise ModelError(f"its pickle is over the limit of {MAX_OPCODES:,} operations")
            match name := opcode.name:
                case "BINPUT" | "LONG_BINPUT" | "MEMOIZE":
                    memo[len(memo) if argument is None else argument] = stack[-1]
                case "BINGET" | "LONG_BINGET":
                    push(memo[argument])
                case _ if name in _LITERALS:
                    push(argument)
                case _ if name in _CONSTANTS:
                    push(_CONSTANTS[name])
                case "MARK":
                    below_marks.append(stack)
                    stack = []
                case "EMPTY_DICT":
                    push({})
                case "EMPTY_LIST" | "EMPTY_SET":
                    push([])
                case "TUPLE" | "TUPLE1" | "TUPLE2" | "TUPLE3":
                    push(tuple(pop(_TUPLE_SIZES.get(name))))
                case "APPEND" | "APPENDS" | "ADDITEMS":
                    values = pop(1 if name == "APPEND" else None)
                    stack[-1].extend(values)
                case "SETITEM" | "SETITEMS":
                    values = pop(2 if name == "SETITEM" else None)
                    if not all(isinstance(key, str | int | float | None) for key in values[::2]):
                        raise ValueError("a dict has keys other than text and numbers")
                    stack[-1].update(zip(values[::2], values[1::2], strict=True))
                case "GLOBAL" | "STACK_GLOBAL":
                    dotted = ".".join(str(argument).split(" ") if argument else pop(2))
                    admit(dotted)
                    push(Global(dotted))
                case "REDUCE" | "NEWOBJ":
                    push(_called(*pop(2)))
                case "BUILD":
                    state = stack.pop()
                    if isinstance(stack[-1], Record):
                        stack[-1].state = state
                case "BINPERSID" if note_id:
                    note_id(stack[-1])
                case "PROTO" | "FRAME" | "BINPERSID" | "STOP":
                    pass
                case _:
                    raise ValueError(f"it uses {name}, which PyTorch does not write")
        return stack.pop()
    except (ValueError, LookupError, TypeError, AttributeError, OverflowError) as error:
        reason = str(error)[:200] if isinstance(error, ValueError) else "it is inconsistent"
        raise ModelError(f"its pickle is truncated or damaged: {reason}") from error


def _called(function: object, arguments: object) -> object:
    if not (isinstance(function, Global) and isinstance(arguments, tuple)):
        raise ValueError("it calls something that is not a class or function")
    if function.name == "collections.OrderedDict" and not arguments:
        return {}
    return Record(function.name, arguments)
