"""Holds the exported C to the simulation's bits, on this machine and on a Cortex-M under QEMU.

Usage: python -m benchmarks.firmware plans [COUNT]    random plans, under the sanitiser
       python -m benchmarks.firmware formats [COUNT]  random formats for `check`, likewise
       python -m benchmarks.firmware cortex-m [COUNT] random plans' own tests, under QEMU
       python -m benchmarks.firmware emlearn          flash, instructions and error beside emlearn's

Exits with 1 if any bit differs.
"""

import re
import shutil
import subprocess
import sys
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import chdir
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

import nnprec
from benchmarks.hardware.comparison import print_table
from nnprec.errors import UserError
from tests.firmware import random_plans
from tests.firmware.random_plans import SANITISED, STRICT, results_of_c, simulated

PLANS, ON_DEVICE, READINGS = 200, 20, 256
TOOLS = ("arm-none-eabi-gcc", "qemu-system-arm")
INSTALL = "apt install gcc-arm-none-eabi libnewlib-arm-none-eabi qemu-system-arm"
# The board's Cortex-M4 runs a Cortex-M0's instructions too.
CORES = {
    "Cortex-M0": ["-mcpu=cortex-m0"],
    "Cortex-M4F": ["-mcpu=cortex-m4", "-mfloat-abi=hard", "-mfpu=fpv4-sp-d16"],
}
QEMU = ["qemu-system-arm", "-M", "mps2-an386", "-nographic", "-semihosting", "-icount", "shift=6"]
LIMIT = 0.02  # of the plans that are set beside emlearn, in the output's units

LAYOUT = """
SECTIONS {
    .text 0 : { KEEP(*(.vectors)) *(.text*) *(.rodata*) }
    .ARM.exidx : { *(.ARM.exidx*) }
    .data 0x20000000 : { *(.data*) }
    .bss : { *(.bss*) }
}
"""
# QEMU loads the data and clears the RAM. Semihosting prints, and gives the exit status.
STARTUP = """
#include <stdint.h>
int main(void);
void host(uint32_t call, const void *argument)
{
    register uint32_t r0 __asm__("r0") = call;
    register const void *r1 __asm__("r1") = argument;
    __asm__ volatile("bkpt 0xab" : "+r"(r0) : "r"(r1) : "memory");
}
static void fault(void) { host(0x18, 0); }
static void reset(void)
{
    *(volatile uint32_t *)0xE000ED88 = 0xF << 20; /* turns the FPU on */
    host(0x18, (const void *)(main() ? 0 : 0x20026));
}
__attribute__((section(".vectors"), used)) static void (*const vectors[])(void) = {
    (void (*)(void))0x20100000, reset, fault, fault};
"""
# QEMU's clock counts instructions, and SysTick reads it. A thousand NOPs give the ratio.
TIMER = """
#include <stdint.h>
#include "inputs.h"
#define TICKS (*(volatile uint32_t *)0xE000E018)
void host(uint32_t call, const void *argument);
uint32_t run(const input_t *input);
static void print(uint32_t word)
{
    char text[10];
    for (int i = 0; i < 8; i++) text[i] = "0123456789abcdef"[word >> (28 - 4 * i) & 15];
    text[8] = ' ', text[9] = 0;
    host(4, text);
}
__attribute__((noinline)) static void nops(void) { __asm__ volatile(".rept 1000\\nnop\\n.endr"); }
int main(void)
{
    *(volatile uint32_t *)0xE000E014 = 0xFFFFFF;
    *(volatile uint32_t *)0xE000E010 = 5;
    nops();
    uint32_t start = TICKS;
    nops();
    print((start - TICKS) & 0xFFFFFF);
    for (unsigned i = 0; i < sizeof inputs / sizeof inputs[0]; i++) {
        start = TICKS;
        const uint32_t result = run(inputs[i]);
        print((start - TICKS) & 0xFFFFFF);
        print(result);
    }
    return 0;
}
"""
EMPTY = "#include <stdint.h>\nuint32_t run(const void *input) { return input != 0; }"
OURS = """
#include "net.c"
uint32_t run(const net_input_t *input) { net_output_t y; net_run(input, &y); return (uint32_t)y; }
"""
THEIRS = """
#include "theirs.h"
uint32_t run(const float *input)
{
    union { float value; uint32_t bits; } y = {eml_net_regress1(&theirs, input, 3)};
    return y.bits;
}
"""


def planned(folder: Path, seed: int) -> tuple[dict, np.ndarray, dict] | None:
    """Exports a random plan. In every other one, the features differ in size."""
    model, readings = random_plans.network(seed)
    options = {**random_plans.plan_options(seed), "dtype": "fixed", "data": readings}
    if seed % 2 and readings.ndim == 2:
        readings *= 4.0 ** -np.arange(readings.shape[1])
    digits = 1 + seed % 3 * 0.5
    report = nnprec.plan(model, **options, min_digits=digits, export=folder / "net.c")
    if report.plan and options["accumulator_bits"]:
        assert "64_t" not in (folder / "net.c").read_text()
    return (model, readings, report) if report.plan else None


def checked(folder: Path, seed: int) -> tuple[dict, np.ndarray, dict] | None:
    (model, readings), keys = random_plans.network(seed), random_plans.formats(seed)
    options = {"data": readings, "precision": keys, "budget": random_plans.ANY_ERROR}
    passed = nnprec.check(model, **options, export=folder / "net.c")
    return (model, readings, keys) if passed else None


def on_this_machine(folder: Path, model: dict, readings: np.ndarray, precision: object) -> bool:
    """Fresh readings, some far outside the formats' ranges."""
    fresh = np.vstack([readings, readings[::-1] * 1.37, readings[:8] * 100])
    expected = simulated(folder, model, fresh, precision=precision)
    return np.array_equal(results_of_c(folder, fresh, ["-O2", *SANITISED]), expected)


def on_cortex_m(folder: Path, *_: object) -> bool:
    """With no library but the compiler's own, which divides on a core that cannot."""
    flags = [*STRICT, "-ffreestanding", "-nostdlib"]
    images = (built(folder, core, ["net.c", "net_test.c"], flags, ["-lgcc"]) for core in CORES)
    return all(emulated(image).returncode == 0 for image in images)


def trials(export: Callable, agrees: Callable[..., bool], count: int) -> Counter[str]:
    """Until so many have been exported."""
    found, seed = Counter[str](), 0
    while found["equal"] + found["different"] < count:
        with TemporaryDirectory() as name:
            try:
                case = export(Path(name), seed)
                outcome = "missed the budget"
                if case:
                    outcome = "equal" if agrees(Path(name), *case) else "different"
            except UserError as error:
                outcome = f"refused: {error.cause.rpartition(') ')[2]}"
        if outcome == "different":
            print(f"Seed {seed} gives other bits.")
        found[outcome] += 1
        seed += 1
    return found


def built(folder: Path, core: str, sources: list[str], flags: list[str], ends: list[str]) -> Path:
    (folder / "startup.c").write_text(STARTUP)
    (folder / "layout.ld").write_text(LAYOUT)
    gcc = [TOOLS[0], "-mthumb", *CORES[core], "-O2", "-ffunction-sections", "-fdata-sections"]
    link = ["startup.o", "-nostartfiles", "-Tlayout.ld", "-Wl,--gc-sections", "-o", "image"]
    subprocess.run([*gcc, "-c", "startup.c"], cwd=folder, check=True)
    subprocess.run([*gcc, *flags, *sources, *link, *ends], cwd=folder, check=True)
    return folder / "image"


def emulated(image: Path) -> subprocess.CompletedProcess[str]:
    command = [*QEMU, "-kernel", image]
    return subprocess.run(command, input="", capture_output=True, text=True, timeout=120)


def sizes(image: Path) -> np.ndarray:
    """Of its flash, and of its static RAM."""
    table = subprocess.run(
        ["arm-none-eabi-size", image], capture_output=True, text=True, check=True
    )
    text, data, zeros = map(int, table.stdout.splitlines()[1].split()[:3])
    return np.array([text + data, data + zeros])


def measured(
    folder: Path, core: str, source: str, type: str, inputs: np.ndarray, flags: list[str]
) -> tuple[np.ndarray, float, np.ndarray]:
    """Its sizes beyond those of an empty function, its instructions, and its results' bits."""
    rows = ",\n".join(str(row).replace("[", "{").replace("]", "}") for row in inputs.tolist())
    declared = f"typedef {type} input_t;\nstatic const input_t inputs[][3] = {{{rows}}};"
    files = {"inputs.h": declared, "timer.c": TIMER, "empty.c": EMPTY, "run.c": source}
    for name, text in files.items():
        (folder / name).write_text(text)
    libraries = ["--specs=nano.specs", "--specs=nosys.specs", "-lm"]
    empty = sizes(built(folder, core, ["timer.c", "empty.c"], flags, libraries))
    image = built(folder, core, ["timer.c", "run.c"], flags, libraries)
    nops, *words = (int(word, 16) for word in emulated(image).stderr.split())
    return sizes(image) - empty, 1000 * np.mean(words[::2]) / nops, np.uint32(words[1::2])


def beside_emlearn(folder: Path, activation: str) -> Iterator[list[str]]:
    """A motor's torque, from scikit-learn's scaler and a 3-16-16-1 network."""
    import emlearn
    from sklearn.neural_network import MLPRegressor

    low, high = np.array([[0, 20, -20], [6000, 28, 20]])
    x = np.random.default_rng(0).uniform(low, high, (2000, 3))
    torque = 0.2 * x[:, 2] * np.tanh(x[:, 1] / 20) - x[:, 0] ** 2 / 4e7
    mean, std = x.mean(0), x.std(0)
    with warnings.catch_warnings(action="ignore"):
        fit = MLPRegressor(hidden_layer_sizes=(16, 16), activation=activation, random_state=0)
        fit.fit((x - mean) / std, torque)
    layers = [{"type": "standardize", "mean": mean.tolist(), "std": std.tolist()}]
    for w, b in zip(fit.coefs_, fit.intercepts_, strict=True):
        dense = {"type": "dense", "units": len(b), "weight": w.T.tolist(), "bias": b.tolist()}
        layers += [dense, activation]
    model = {"input": {"range": np.transpose([low, high]).tolist()}, "layers": layers[:-1]}
    options = {"word_lengths": "8,16", "accumulator_bits": 32, "export": folder / "net.c"}
    report = nnprec.plan(
        model, dtype="fixed", data=x, budget={"max_proved_error": LIMIT}, **options
    )
    header = (folder / "net.h").read_text()
    scales, offsets, step = (
        np.array(
            re.search(rf"NET_{name} {{(.*?)}}", header, re.S)[1].replace("\\", "").split(","), float
        )
        for name in ("INPUT_SCALES", "INPUT_OFFSETS", "OUTPUT_SCALES")
    )
    with chdir(folder):  # emlearn builds in the working folder
        emlearn.convert(fit, method="loadable").save(name="theirs", file="theirs.h")

    x, type = x[:READINGS], re.search(r"typedef (\w+) net_input_t", header)[1]
    true, proved = fit.predict((x - mean) / std), report.runs[0].worst_case.proved_error
    for core in CORES:
        codes, include = np.rint((x - offsets) / scales).astype(int), [f"-I{emlearn.includedir}"]
        *ours, bits = measured(folder, core, OURS, type, codes, [])
        *theirs, floats = measured(folder, core, THEIRS, "float", (x - mean) / std, include)
        for name, ((flash, ram), instructions), y, bound in (
            ("nnprec", ours, bits.view(np.int32) * step, f"{proved:.2g}"),
            ("emlearn", theirs, floats.view(np.float32), ""),
        ):
            figures = f"{flash:,}", f"{ram:,}", f"{instructions:,.0f}"
            yield [activation, core, name, *figures, f"{abs(y - true).max():.2g}", bound]


def emlearn_table() -> None:
    with TemporaryDirectory() as name:
        rows = [row for each in ("relu", "tanh") for row in beside_emlearn(Path(name), each)]
    heads = ["Activation", "Core", "C from", "Flash, B", "Static RAM, B", "Instructions"]
    print_table([*heads, "Largest error", "Proved error"], rows)


def missing_tools() -> str | None:
    if missing := [tool for tool in TOOLS if not shutil.which(tool)]:
        return f"no {' or '.join(missing)}; on Debian or Ubuntu, run: {INSTALL}"
    return None


def checks() -> Iterator[tuple[str, str, str, bool]]:
    """For `benchmarks.validate`."""
    for what, agrees, count in (
        ("under the sanitiser", on_this_machine, PLANS),
        ("on a Cortex-M", on_cortex_m, ON_DEVICE),
    ):
        if agrees is on_cortex_m and (missing := missing_tools()):
            yield f"Plans with equal bits {what}", missing, str(count), False
            return
        equal = trials(planned, agrees, count)["equal"]
        yield f"Plans with equal bits {what}", str(equal), str(count), equal == count
    emlearn_table()


def main(part: str = "", count: str = "") -> bool:
    parts = {
        "plans": (planned, on_this_machine, PLANS),
        "formats": (checked, on_this_machine, PLANS),
        "cortex-m": (planned, on_cortex_m, ON_DEVICE),
    }
    if part not in (*parts, "emlearn"):
        sys.exit(__doc__)
    if part in ("cortex-m", "emlearn") and (missing := missing_tools()):
        sys.exit(f"There is {missing}")
    if part == "emlearn":
        emlearn_table()
        return True
    export, agrees, usual = parts[part]
    found = trials(export, agrees, int(count or usual))
    print_table(["Outcome", "Networks"], [[name, str(n)] for name, n in found.most_common()])
    return not found["different"]


if __name__ == "__main__":
    sys.exit(0 if main(*sys.argv[1:3]) else 1)
