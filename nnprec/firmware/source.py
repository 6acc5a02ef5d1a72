"""A routine's constants and functions as C99.

Every operand is converted to `int32_t` or `int64_t` first, so nothing depends on the width of
`int`. No negative number is shifted, and no conversion changes a value.
"""

import re
import textwrap
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from nnprec.errors import counted
from nnprec.firmware.integers import (
    Entry,
    Expression,
    Formula,
    Integer,
    Load,
    Loop,
    Memory,
    RunningTotal,
    loads_of,
    parts_of,
    whole,
)
from nnprec.firmware.nests import Nest
from nnprec.firmware.routine import CType, Pass, Routine

WIDTH = 100
_INT = CType(16)  # the least that C promises of an `int`
_LONG = 48  # characters of an operand, from which its line would have to be broken
_NAME_LENGTH = 24  # with its prefix and purpose, within the 63 characters that C99 tells apart

# By mode: what it does, and when the quotient that was rounded down goes up by one.
ROUNDINGS = {
    "up": ("up", "rest > 0"),
    "toward_zero": ("toward zero", "rest > 0 && x < 0"),
    "nearest_up": ("to nearest, and ties up", "rest >= half"),
    "nearest_down": ("to nearest, and ties down", "rest > half"),
    "nearest_even": (
        "to nearest, and ties to even",
        "rest > half || (rest == half && (whole & 1))",
    ),
    "nearest_away": (
        "to nearest, and ties away from zero",
        "rest > half || (rest == half && x > 0)",
    ),
    "nearest_zero": ("to nearest, and ties toward zero", "rest > half || (rest == half && x < 0)"),
}


def _shift_helper(mode: str) -> str:
    words, goes_up = ROUNDINGS[mode]
    half = "    const T half = (T)1 << (bits - 1);\n" if "half" in goes_up else ""
    return f"""\
/* x / 2^bits, rounded {words}. */
static inline T shift_{mode}N(T x, int bits)
{{
    const T whole = shift_downN(x, bits);
    const T rest = x & (((T)1 << bits) - 1);
{half}    return whole + ({goes_up});
}}"""


# T stands for the type, and N for its bits.
_HELPERS = {
    "larger": """\
static inline T largerN(T a, T b)
{
    return a > b ? a : b;
}""",
    "magnitude": """\
static inline T magnitudeN(T x)
{
    return x < 0 ? -x : x;
}""",
    "clamp": """\
static inline T clampN(T x, T low, T high)
{
    return x < low ? low : x > high ? high : x;
}""",
    "wrap": """\
/* The low bits of x, as a two's complement number. */
static inline T wrapN(T x, int bits)
{
    const T sign = (T)1 << (bits - 1);
    return (x & (sign - 1)) - (x & sign);
}""",
    "shift_down": """\
/* x / 2^bits, rounded down. C leaves >> of a negative number to the compiler. */
static inline T shift_downN(T x, int bits)
{
    return x < 0 ? ~(~x >> bits) : x >> bits;
}""",
    **{f"shift_{mode}": _shift_helper(mode) for mode in ROUNDINGS},
    "divide": """\
/* a 2^bits / b rounded down, for b > 0, with one more bit that is set if a remainder is left.
 * It finds `at_once` bits at a time, so that nothing overflows. */
static inline T divideN(T a, T b, int bits, int at_once)
{
    T whole = a / b, rest = a % b;
    if (rest < 0) {
        whole -= 1;
        rest += b;
    }
    for (; bits > 0; bits -= at_once) {
        const T unit = (T)1 << (bits < at_once ? bits : at_once);
        whole = whole * unit + rest * unit / b;
        rest = rest * unit % b;
    }
    return 2 * whole + (rest != 0);
}""",
}


def harmless(text: str) -> str:
    """For a comment: nothing that could end it, or join lines, and nothing but ASCII."""
    return re.sub(r"[^ -~]|[*?\\]", "_", text)


def comment(text: str) -> str:
    lines = textwrap.wrap(harmless(text), WIDTH - 6, break_on_hyphens=False)
    return "/* " + "\n * ".join(lines) + " */"


def number(value: int) -> str:
    """C has no negative literals, and the magnitude of a type's least value does not fit in it."""
    return {-(2**31): "INT32_MIN", -(2**63): "INT64_MIN"}.get(value, str(value))


def initialiser(items: Iterable[str], indent: str = "    ") -> str:
    return textwrap.fill(
        ", ".join(items),
        WIDTH,
        initial_indent=indent,
        subsequent_indent=indent,
        break_on_hyphens=False,
    )


def c_source(routine: Routine, name: str) -> str:
    """All but the includes and the entry point for doubles."""
    source = _Source(routine)
    functions = [*map(source.function, routine.functions)]
    helpers = [
        re.sub(r"\bT\b", f"int{bits}_t", text).replace("N(", f"{bits}(")
        for bits in (32, 64)
        for helper, text in _HELPERS.items()
        if (helper, bits) in source.helpers
    ]
    ram = [f"static int{bits}_t ram{bits}[{count}];" for bits, count in routine.ram.items()]
    if ram:
        ram.insert(
            0, "/* The layers' results. Each takes the place of ones that have been read. */"
        )
    calls = source.calls if source.reads_input else ["(void)input;", *source.calls]
    run = [f"void {name}_run(const {name}_input_t *input, {name}_output_t *output)", "{"]
    run += [*(f"    {call}" for call in calls), "}"]
    return "\n\n".join(filter(None, [*helpers, *functions, "\n".join(ram), "\n".join(run)]))


class _Text(NamedTuple):
    text: str
    type: CType | None  # None for a literal
    bare: bool = True  # it needs no parentheses

    def to(self, type: CType) -> str:
        """As an operand."""
        text = self.text if self.bare else f"({self.text})"
        return text if self.type in (None, type) else f"({type}){text}"

    def assigned(self, type: CType) -> str:
        """A conversion that widens needs no cast."""
        own = self.type
        widens = own in (None, type) or (own and type.signed and own.bits < type.bits)
        return self.text if widens else self.to(type)


class _Source:
    def __init__(self, routine: Routine) -> None:
        self.routine = routine
        self.helpers: set[tuple[str, int]] = set()
        self.calls: list[str] = []
        self.reads_input = False
        self.names: dict[Memory, str] = {}
        self._taken = Counter[str]()
        self._prefix, self._definitions = "", list[str]()

    def function(self, passes: Sequence[Pass]) -> str:
        """With the constants that it is the first to use."""
        routine, layer = self.routine, self.routine.simulation.table.graph.layers[passes[0].layer]
        word = re.sub(r"[^A-Za-z0-9]+", "_", layer.name)[-_NAME_LENGTH:].strip("_")
        self._prefix, self._definitions = f"layer{len(self.calls) + 1}_{word}".rstrip("_"), []
        written = [*dict.fromkeys(each.target for each in passes)]
        read = (x for each in passes for x in each.reads if x.values is None and x not in written)
        buffers = {**_numbered("x", [*dict.fromkeys(read)]), **_numbered("work", written[:-1])}
        buffers[written[-1]] = "y"
        self.names |= buffers
        variables = Counter[str]()
        body = [line for each in passes for line in _Block(self, each, variables).lines]
        parameters = (
            f"{'' if x in written else 'const '}{routine.type_of(x)} *{name}"
            for x, name in buffers.items()
        )
        self.calls.append(f"{self._prefix}({', '.join(map(self._pointer, buffers))});")
        head = f"static void {self._prefix}({', '.join(parameters)})"
        lines = [comment(self._about(passes)), head, "{", *body, "}"]
        return "\n\n".join([*self._definitions, "\n".join(lines)])

    def _about(self, passes: Sequence[Pass]) -> str:
        table, last = self.routine.simulation.table, passes[-1]
        layer, keys = table.graph.layers[last.layer], table.layers[last.layer]
        words = [f"{layer.name} ({layer.type}): {counted(last.target.size, 'value')}"]
        if keys.storage.fixed:
            words[0] += f" in {keys.storage.name}"
        words.append(f"No step needs over {self.routine.widths[last.layer]} bits.")
        return ". ".join(words)

    def _pointer(self, memory: Memory) -> str:
        array, start, type = self.routine.homes[memory]
        self.reads_input |= array == "input"
        if memory in self.routine.given:
            return f"{array} + {start}" if start else array
        return f"{'' if type.signed else f'({type} *)'}&{array}[{start}]"

    def array(self, memory: Memory) -> str:
        """Its name. Constants are defined when they are first asked for."""
        memory = self.routine.tables.get(memory, memory)
        if memory not in self.names:
            assert memory.values is not None
            name = f"{self._prefix}_{memory.purpose}"
            self._taken[name] += 1
            name += str(self._taken[name]) if self._taken[name] > 1 else ""
            self.names[memory] = name
            values = initialiser(map(number, memory.values.tolist()))
            units = f" /* times 2^{-memory.point} */" if memory.point else ""
            declared = f"static const {self.routine.type_of(memory)} {name}[{memory.size}]"
            self._definitions.append(f"{declared} = {{{units}\n{values}\n}};")
        return self.names[memory]


def _numbered(word: str, memories: Sequence[Memory]) -> dict[Memory, str]:
    return {x: f"{word}{i}" if len(memories) > 1 else word for i, x in enumerate(memories, 1)}


class _Block:
    """One pass: loops over its results, and inside them any loops over terms."""

    def __init__(self, source: _Source, each: Pass, variables: Counter[str]) -> None:
        self._source, self._routine = source, source.routine
        self.lines: list[str] = []
        self._depth, self._locals = 1, variables
        parts = [*parts_of(each.value)]
        self._uses = Counter(arg for part in parts for arg in part.args)
        self._sums = [part for part in parts if isinstance(part, Loop)]
        self._known: dict[Expression, _Text] = {}
        self._totals: list[_Text] = []  # the present loop's, and its earlier run's
        self._over_terms = each.over_terms
        largest = max(x.size for x in (each.target, *each.reads))
        self._counter = "int" if max(largest, each.places.size) < 2**14 else "int32_t"
        with self._loops("i", each.over_results) as (target, *indices):
            self._indices = dict(zip(loads_of(each.value), indices, strict=True))
            value = self._text(each.value).assigned(self._routine.type_of(each.target))
            self._line(f"{source.names[each.target]}[{_sum(target)}] = {value};")

    def _line(self, text: str) -> None:
        indent = "    " * self._depth
        wrapped = textwrap.wrap(
            text,
            WIDTH,
            initial_indent=indent,
            subsequent_indent=indent + " " * 8,
            break_long_words=False,
            break_on_hyphens=False,
        )
        self.lines += wrapped

    @contextmanager
    def _braces(self, *heads: str) -> Iterator[None]:
        for head in heads:
            self._line(f"{head} {{")
            self._depth += 1
        known = dict(self._known)
        yield
        self._known = known
        for _ in heads:
            self._depth -= 1
            self._line("}")

    @contextmanager
    def _loops(self, letter: str, nest: Nest) -> Iterator[list[list[str]]]:
        """Gives the terms of each array's index."""
        loops, indices = nest.loops, []
        names = [f"{letter}{i}" if len(loops) > 1 else letter for i in range(len(loops))]
        for i, start in enumerate(nest.starts):
            strides = zip(names, (int(each[i]) for _, each in loops), strict=True)
            terms = [x if n == 1 else f"{n} * {x}" for x, n in strides if n]
            terms += [str(start)] if start else []
            if table := nest.tables.get(i):
                terms = [f"({self._counter}){self._source.array(table)}[{_sum(terms)}]"]
            indices.append(terms)
        counts = zip(names, (count for count, _ in loops), strict=True)
        heads = [f"for ({self._counter} {x} = 0; {x} < {n}; {x}++)" for x, n in counts]
        with self._braces(*heads):
            yield indices

    def _local(self, word: str) -> str:
        self._locals[word] += 1
        return word if self._locals[word] == 1 else f"{word}{self._locals[word]}"

    def _text(self, x: Expression) -> _Text:
        """One that is used twice, or that is long, gets a variable."""
        if x not in self._known:
            found = self._written(whole(x))
            is_long = self._uses[x] == 1 and len(found.text) > _LONG and not self._is_summed(x)
            if (self._uses[x] > 1 or is_long) and isinstance(x, Formula | Entry | Load):
                is_test = isinstance(x, Formula) and x.kind == "test"
                type, name = _INT if is_test else _type_for(x.bits), self._local("t")
                self._line(f"const {'int' if is_test else type} {name} = {found.assigned(type)};")
                found = _Text(name, type)
            self._known[x] = found
        return self._known[x]

    def _is_summed(self, x: Expression) -> bool:
        """Whether it is a loop's step or its term, which have a line to themselves."""
        return any(x in (loop.args[1], *loop.args[1].args, *loop.args[2:]) for loop in self._sums)

    def _written(self, x: Integer) -> _Text:
        if isinstance(x, Formula):
            return self._formula(x)
        if isinstance(x, Loop):
            return self._loop(x)
        if isinstance(x, RunningTotal):
            return self._totals[x.earlier]
        if isinstance(x, Load | Entry):
            index = _sum(self._indices[x]) if isinstance(x, Load) else self._text(x.args[0]).text
            return _Text(
                f"{self._source.array(x.memory)}[{index}]", self._routine.type_of(x.memory)
            )
        return _Text(number(x.low), None, x.low >= 0)

    def _formula(self, x: Formula) -> _Text:
        type = _type_for(max(x.bits, x.room, *(whole(arg).bits for arg in x.args)))
        args = [*map(self._text, x.args)]
        if x.kind == "call":
            self._source.helpers.add((x.text, type.bits))
            if x.text.startswith("shift"):
                self._source.helpers.add(("shift_down", type.bits))
            operands = ", ".join(arg.assigned(type) for arg in args)
            return _Text(f"{x.text}{type.bits}({operands})", type)
        texts = [arg.to(type) for arg in args]
        if len(args) == 3:  # a choice, whose literals nothing else would widen
            texts[0] = args[0].text
            texts[1] = texts[1] if args[1].type or args[2].type else f"({type}){texts[1]}"
        return _Text(x.text.format(*texts), _INT if x.kind == "test" else type, False)

    def _loop(self, x: Loop) -> _Text:
        first, step, *merged = x.args
        type, start = _type_for(x.bits), self._text(first)
        total, earlier = self._local("total"), ""
        self._line(f"{type} {total} = {start.assigned(type)};")
        if x.order:
            runs = -(-(x.terms + x.counted) // x.order.run)
            stack, depth, done = map(self._local, ("runs", "depth", "done"))
            earlier = f"{stack}[{depth}]"
            self._line(f"{type} {stack}[{runs.bit_length() if x.order.tree else 1}] = {{0}};")
            self._line(f"{self._counter} {depth} = 0, {done} = {x.counted};")
        self._totals = [_Text(total, type), _Text(earlier, type)]

        def merge(head: str) -> None:
            with self._braces(head):
                self._line(f"{depth}--;")
                self._line(f"{total} = {self._text(merged[0]).assigned(type)};")

        loads, outer = loads_of(step), dict(self._indices)
        with self._loops("k", self._over_terms[x]) as indices:
            self._indices |= {y: outer[y] + terms for y, terms in zip(loads, indices, strict=False)}
            if x.order:
                run, counter = x.order.run, self._counter
                with self._braces(f"if ({done} > 0 && {done} % {run} == 0)"):
                    carries = (
                        f"for ({counter} n = {done} / {run}; n % 2 == 0 && {depth} > 0; n /= 2)"
                    )
                    merge(carries if x.order.tree else f"if ({depth} > 0)")
                    self._line(f"{stack}[{depth}++] = {total};")
                    self._line(f"{total} = 0;")
                self._line(f"{done}++;")
            self._advance(total, type, step)
        self._indices = outer
        if x.order:
            merge(f"while ({depth} > 0)")
        return _Text(total, type)

    def _advance(self, total: str, type: CType, step: Expression) -> None:
        adds = isinstance(step, Formula) and step.text == "{0} + {1}"
        if adds and isinstance(step.args[0], RunningTotal):
            self._line(f"{total} += {self._text(step.args[1]).assigned(type)};")
        elif not isinstance(step, RunningTotal):
            self._line(f"{total} = {self._text(step).assigned(type)};")


def _type_for(bits: int) -> CType:
    return CType(32 if bits <= 32 else 64)


def _sum(terms: Sequence[str]) -> str:
    return " + ".join(terms).replace("+ -", "- ") or "0"
