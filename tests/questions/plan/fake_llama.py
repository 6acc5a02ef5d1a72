"""Stands in for llama-quantize and llama-imatrix, with the types that the gguf package can make.

It logs each call in FAKE_LOG. FAKE_FAULT makes the run that writes the mix go wrong, and
FAKE_UNFIT names a stock mix that cannot be made.
"""

import os
import re
import signal
import sys
import time
from pathlib import Path

import gguf
import numpy as np

STOCK = {"Q4_K_M": "Q4_0", "Q5_K_M": "Q5_0", "Q8_0": "Q8_0"}  # and the type of all their matrices


def install(folder, monkeypatch, tensors):
    """Dry runs are many, so the shell answers them, for a model with these tensors."""

    def mebibytes(type):
        return sum(_quantised(x.name, x.data, type)[0].nbytes for x in tensors) / 2**20

    sizes = "".join(f"{mix}) s={mebibytes(type):.2f};; " for mix, type in STOCK.items())
    sizes = f'"$FAKE_UNFIT") echo "ncols 48 not divisible by 32"; exit 1;; {sizes}'
    dry = f'case "$5" in {sizes}*) s=99.00;; esac; echo "quant size  = $s MiB"; exit'
    dry = f'test -f "$3" || exit 1; {dry}'  # the importance, on which a real mix's size depends
    folder.mkdir()
    for name in ("quantize", "imatrix"):
        script = folder / f"llama-{name}"
        run = f'exec "{sys.executable}" "{__file__}" {name} "$@"'
        script.write_text(f'#!/bin/sh\nif [ "$1" = --dry-run ]; then {dry}; fi\n{run}\n')
        script.chmod(0o755)
    monkeypatch.setenv("PATH", str(folder))
    monkeypatch.setenv("FAKE_LOG", str(folder / "log"))


def _quantised(name, values, type):
    kind = gguf.GGMLQuantizationType[type if values.ndim == 2 and "position" not in name else "F32"]
    return gguf.quantize(np.asarray(values), kind), kind


def _write(writer):
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def imatrix(arguments):
    writer = gguf.GGUFWriter(arguments[arguments.index("-o") + 1], "imatrix")
    writer.add_array("imatrix.datasets", [arguments[arguments.index("-f") + 1]])
    writer.add_tensor("blk.0.ffn_up.weight.counts", np.ones(1, np.float32))
    _write(writer)


def quantize(arguments):
    *pairs, source, made, mix, _ = arguments
    options = dict(zip(pairs[::2], pairs[1::2], strict=True))
    known = {x.name for x in gguf.GGUFReader(options["--imatrix"]).tensors}
    assert known >= {"blk.0.ffn_up.weight.counts", "token_embd.weight.in_sum2"}
    listed = options.get("--tensor-type-file")
    rules = [x.split("=") for x in Path(listed).read_text().split()] if listed else []
    fault = os.environ.get("FAKE_FAULT") if made == "mix.gguf" else None
    if fault == "ignores":
        rules = []
    reader = gguf.GGUFReader(source)
    writer = gguf.GGUFWriter(made, reader.fields["general.architecture"].contents())
    for key, field in reader.fields.items():
        if not key.startswith(("GGUF.", "general.architecture")):
            writer.add_key_value(key, field.contents(), *field.types)
    for x in reader.tensors:
        type = next(
            (type for rule, type in rules if re.search(rule, x.name)), STOCK.get(mix, "F32")
        )
        values = x.data * np.float32(1.5 if fault == "spoils" else 1)
        data, kind = _quantised(x.name, values, type.upper())
        writer.add_tensor(x.name, data, raw_dtype=kind)
    _write(writer)
    if fault in ("fails", "cuts"):
        os.truncate(made, 20_000)
    if fault == "fails":
        sys.exit("no space left on device")
    if fault == "hangs":  # until the test's own process, which started it, is told to stop
        os.kill(os.getppid(), signal.SIGTERM)
        time.sleep(60)


if __name__ == "__main__":
    with Path(os.environ["FAKE_LOG"]).open("a") as log:
        print(*sys.argv[1:], file=log)
    {"imatrix": imatrix, "quantize": quantize}[sys.argv[1]](sys.argv[2:])
