"""The names in `Graph.module_outputs`.

`norm` is a module's first floating-point output, and `attention[1]` its second. `norm(0)` and
`attention(mask)` are inputs. In a module's second call, `relu#2` stands for its path.
"""

import re
from typing import NamedTuple

_NAME = re.compile(r"(.*?)(?:#(\d+))?(?:\[\d+\]|(\(.*\)))?", re.DOTALL)


class Port(NamedTuple):
    path: str
    call: int  # from 1
    is_input: bool

    @classmethod
    def named(cls, name: str) -> "Port":
        match = _NAME.fullmatch(name)
        assert match
        return cls(match[1], int(match[2] or 1), bool(match[3]))


def output_name(path: str, call: int, position: int) -> str:
    return f"{_called(path, call)}[{position}]" if position else _called(path, call)


def input_name(path: str, call: int, argument: str) -> str:
    return f"{_called(path, call)}({argument})"


def _called(path: str, call: int) -> str:
    return f"{path}#{call}" if call > 1 else path
