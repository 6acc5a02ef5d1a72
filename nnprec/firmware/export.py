"""NAME.c, NAME.h and NAME_test.c: the routine, its interface, and the simulation's own results."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby

import numpy as np

from nnprec.engine.model import Model
from nnprec.firmware.integers import codes_of
from nnprec.firmware.routine import InputPort, Routine
from nnprec.firmware.source import ROUNDINGS, c_source, comment, harmless, initialiser, number
from nnprec.firmware.vectors import vectors
from nnprec.numerics.arrays import Array
from nnprec.numerics.quantizers import Levels
from nnprec.numerics.rules import Rounding

_SIGNS = {"add": "+", "sub": "-", "mul": "*", "div": "/"}
_MOST_ROWS = 32  # of the header's table, for one input


def c_files(
    routine: Routine, model: Model, name: str, worst: Mapping[str, Array], about: str
) -> tuple[str, str, str]:
    """The source, the header and the test. `about` is a sentence on how far off it may be."""
    if routine.flaws:
        raise routine.flaws[0]
    origin = f"{model.name or 'A network'} in fixed point, as nnprec simulates it, bit for bit."
    source = [
        comment(origin),
        f'#include "{name}.h"',
        c_source(routine, name),
        _double_source(routine, name),
    ]
    header = _header(routine, model, name, f"{origin} {about}")
    return "\n\n".join(source) + "\n", header, _test(routine, model, name, worst)


def _header(routine: Routine, model: Model, name: str, about: str) -> str:
    macro, inputs, outputs = name.upper(), routine.inputs, routine.outputs
    pairs = (port.scale_and_offset for port in inputs)
    scales, offsets = (np.concatenate(each) for each in zip(*pairs, strict=True))
    steps = np.concatenate([np.full(port.size, 2.0**-port.point) for port in outputs])
    memory = (
        f"Its constants take {routine.flash_bytes:,} bytes of flash. It needs "
        f"{routine.ram_bytes:,} bytes of RAM, with the input and the output. "
        "The code and the stack come on top."
    )
    described = "\n".join(f" *   {harmless(row)}" for row in _input_rows(routine, model))
    results = "\n".join(
        f" *   {_span('output', x.start, x.size)}  {harmless(x.name)}: scale 2^{-x.point}"
        for x in outputs
    )
    return f"""\
{comment(f"{about} {memory}")}

#ifndef {macro}_H
#define {macro}_H

#include <stdint.h>

#ifdef __cplusplus
extern "C" {{
#endif

/* Each input is (reading - offset) / scale, as a whole number. Tensors are in row-major order.
{described}
 * Take the scales and offsets from the macros, which have all their digits. */
#define {macro}_INPUTS {len(scales)}
typedef {routine.input_type} {name}_input_t;
{_list_macro(f"{macro}_INPUT_SCALES", scales)}
{_list_macro(f"{macro}_INPUT_OFFSETS", offsets)}

/* Each output, times its scale, is in the network's own units.
{results}
 */
#define {macro}_OUTPUTS {len(steps)}
typedef {routine.output_type} {name}_output_t;
{_list_macro(f"{macro}_OUTPUT_SCALES", steps)}

/* It is defined for any input. The two arrays must not overlap. The buffers are static, so one
 * call must end before the next begins. */
void {name}_run(const {name}_input_t *input, {name}_output_t *output);

#ifdef {macro}_WITH_DOUBLE
/* The same, from readings and to results in the network's own units. */
void {name}_run_double(const double *input, double *output);
#endif

#ifdef __cplusplus
}}
#endif

#endif
"""


def _input_rows(routine: Routine, model: Model) -> Iterator[str]:
    """One for each run of values with the same name, range and scale."""
    for port in routine.inputs:
        (scales, offsets), (low, high) = port.scale_and_offset, codes_of(port.rounding.format)
        features, rows = model.features or (port.name,), model.graph.rows
        names = np.tile(np.repeat(features, port.size // rows // len(features)), rows).tolist()
        if model.box:
            ranges = zip(names, *model.range_of(port.name), strict=True)
            names = [f"{name} in [{least:.10g}, {most:.10g}]" for name, least, most in ranges]
        runs = [
            (key, len([*run])) for key, run in groupby(zip(names, scales, offsets, strict=True))
        ]
        start = port.start
        for (name, scale, offset), count in runs[:_MOST_ROWS]:
            least, most = sorted(offset + scale * code for code in (low, high))
            yield (
                f"{_span('input', start, count)}  {name}: scale {scale:.6g}, offset {offset:.6g}, "
                f"holds {least:.6g} to {most:.6g}"
            )
            start += count
        if len(runs) > _MOST_ROWS:
            yield "and so on, as listed below"
        if port.quantizer:
            yield "A reading must be one that input.quantize gives. Its step is part of the error."
        beyond = "saturate" if port.rounding.saturates else "wrap"
        yield f"Round {_direction(port.rounding)}, and {beyond} at {low} and {high}."


def _direction(rounding: Rounding) -> str:
    return "down" if rounding.mode == "down" else ROUNDINGS[rounding.mode][0]


def _span(array: str, start: int, size: int) -> str:
    return f"{array}[{start}]" if size == 1 else f"{array}[{start} to {start + size - 1}]"


def _list_macro(name: str, values: Array) -> str:
    """An initialiser, which costs nothing unless it is used."""
    lines = initialiser(map(repr, values.tolist()), " " * 6).split("\n")
    if len(lines) == 1 and len(name) + len(lines[0]) < 92:
        return f"#define {name} {{{lines[0].strip()}}}"
    return " \\\n".join([f"#define {name} {{", *(line[2:] for line in lines), "}"])


# The entry point for doubles


def _double_source(routine: Routine, name: str) -> str:
    """It takes the simulation's own steps, so that a reading on a boundary gets the same code."""
    macro, helpers, body = name.upper(), dict[str, str](), list[str]()
    for port in routine.inputs:
        body += _conversion(port, f"{name}_input_t", helpers)
    body.append(f"    {name}_run(codes, results);")
    for each in routine.outputs:
        i = f"{each.start} + i" if each.start else "i"
        body += [
            f"    for (int32_t i = 0; i < {each.size}; i++) {{",
            f"        output[{i}] = (double)results[{i}] * {2.0**-each.point!r};",
            "    }",
        ]
    run = [
        f"void {name}_run_double(const double *input, double *output)",
        "{",
        f"    {name}_input_t codes[{macro}_INPUTS];",
        f"    {name}_output_t results[{macro}_OUTPUTS];",
        *body,
        "}",
    ]
    return "\n\n".join([f"#ifdef {macro}_WITH_DOUBLE", *helpers.values(), "\n".join(run), "#endif"])


def _conversion(port: InputPort, type: str, helpers: dict[str, str]) -> list[str]:
    """The loop that gives one input its codes. It adds the helpers that it calls."""
    rounding, arrays = port.rounding, list[str]()
    low, high = codes_of(rounding.format)

    def operand(values: Array | float) -> str:
        values = np.broadcast_to(values, port.shape).ravel()
        if (values == values[0]).all():
            return repr(float(values[0]))
        listed = initialiser(map(repr, values.tolist()), " " * 12)
        arrays.append(f"static const double c{len(arrays) + 1}[] = {{\n{listed}\n        }};")
        return f"c{len(arrays)}[i]"

    def whole(mode: str) -> str:
        helpers.setdefault("down", _FLOOR)
        if mode != "down":
            helpers.setdefault(mode, _whole_helper(mode))
        return f"whole_{mode}"

    i = f"{port.start} + i" if port.start else "i"
    steps = [f"double x = input[{i}];"]
    if isinstance(levels := port.quantizer, Levels):
        step, nearest = operand(levels.step), whole("nearest_even")
        steps.append("/* The converter's nearest level. */")
        if np.isfinite(levels.low).all() and np.isfinite(levels.high).all():
            first, last = operand(levels.low), operand(levels.high)
            steps += [
                f"x = x < {first} ? {first} : x > {last} ? {last} : x;",
                f"x = {nearest}((x - {first}) / {step}) * {step};",
                f"x += {first};",
                f"x = {last} - x < {step} / 2 ? {last} : x;",
            ]
        else:
            steps.append(f"x = {nearest}(x / {step}) * {step};")
    steps += [f"x {_SIGNS[op]}= {operand(each.reshape(port.shape))};" for op, each in port.steps]
    steps.append(f"x = {whole(rounding.mode)}(x * {operand(1 / port.last_places)});")
    if rounding.wrap:
        period = float(high - low + 1)
        steps.append(f"x -= whole_down((x + {float(-low)!r}) / {period!r}) * {period!r};")
    # A NaN fails the first test, and so takes the least code.
    steps.append(f"x = x > {float(low)!r} ? x : {float(low)!r};")
    steps.append(f"codes[{i}] = ({type})(x < {float(high)!r} ? x : {float(high)!r});")
    inside = (f"        {line}" for line in (*arrays, *steps))
    return [f"    for (int32_t i = 0; i < {port.size}; i++) {{", *inside, "    }"]


_FLOOR = """\
/* floor(x), without a library. From 2^52 on, every double is whole. */
static double whole_down(double x)
{
    const double size = x < 0 ? -x : x;
    if (!(size < 4503599627370496.0)) {
        return x;
    }
    double whole = (double)(int32_t)(x / 1073741824.0) * 1073741824.0;
    whole += (double)(int32_t)(x - whole);
    return whole > x ? whole - 1 : whole;
}"""


def _whole_helper(mode: str) -> str:
    words, goes_up = ROUNDINGS[mode]
    goes_up = goes_up.replace("(whole & 1)", "whole_down(whole / 2) * 2 < whole")
    return f"""\
/* x, rounded {words}. */
static double whole_{mode}(double x)
{{
    const double whole = whole_down(x), rest = x - whole;
    return whole + ({goes_up.replace("half", "0.5")});
}}"""


# The test


def _test(routine: Routine, model: Model, name: str, worst: Mapping[str, Array]) -> str:
    macro, cases = name.upper(), list[str]()
    for title, inputs, outputs in vectors(routine, model, worst):
        cases.append(f"    /* {title} */")
        cases += [_case(*pair) for pair in zip(inputs.tolist(), outputs.tolist(), strict=True)]
    listed = "\n".join(cases)
    return f"""\
/* Holds {name}_run to the results of nnprec's simulation. It returns 0 if every bit is equal.
 *
 *   cc {name}.c {name}_test.c -o {name}_test && ./{name}_test
 *
 * In a freestanding build it prints nothing, and needs no library. */

#include "{name}.h"

#if __STDC_HOSTED__
#include <stdio.h>
#endif

static const struct {{
    {name}_input_t input[{macro}_INPUTS];
    {name}_output_t expected[{macro}_OUTPUTS];
}} cases[] = {{
{listed}
}};

int main(void)
{{
    const long count = (long)(sizeof cases / sizeof cases[0]);
    long wrong = 0;
    for (long i = 0; i < count; i++) {{
        {name}_output_t output[{macro}_OUTPUTS];
        {name}_run(cases[i].input, output);
        for (long j = 0; j < {macro}_OUTPUTS; j++) {{
            if (output[j] != cases[i].expected[j]) {{
#if __STDC_HOSTED__
                printf("Case %ld gives %ld in output %ld, and not %ld.\\n", i, (long)output[j], j,
                       (long)cases[i].expected[j]);
#endif
                wrong++;
                break;
            }}
        }}
    }}
#if __STDC_HOSTED__
    printf("%ld of %ld cases give the simulation's bits.\\n", count - wrong, count);
#endif
    return wrong > 0;
}}
"""


def _case(inputs: Sequence[int], outputs: Sequence[int]) -> str:
    given, expected = (", ".join(map(number, x)) for x in (inputs, outputs))
    if len(given) + len(expected) < 86:
        return f"    {{{{{given}}}, {{{expected}}}}},"
    given, expected = (initialiser(map(number, x), " " * 6).lstrip() for x in (inputs, outputs))
    return f"    {{{{{given}}},\n     {{{expected}}}}},"
