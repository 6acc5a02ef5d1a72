"""Runs llama.cpp's programs in a scratch folder, and reads what they make."""

import re
import shutil
import subprocess
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import gguf
import numpy as np

from nnprec.engine.executor import thread_count
from nnprec.errors import UserError
from nnprec.files import write_atomically
from nnprec.frontends.torch.huggingface.gguf_file import GgufFile
from nnprec.numerics.arrays import Array
from nnprec.questions.plan.llama_cpp.sizes import Types

_QUANTIZE, _IMATRIX = "llama-quantize", "llama-imatrix"
# Names within the folder. llama-quantize records two of them in its file, so none is a whole path.
_TEXT, _TYPES, _IMPORTANCE = "text.txt", "types.txt", "imatrix.gguf"
MEASURED_IMPORTANCE = "measured.gguf"

# llama.cpp's own mixes, without those that a better one of the same size has replaced.
_STOCK = (
    "IQ1_S IQ1_M IQ2_XXS IQ2_XS IQ2_S IQ2_M Q2_K_S Q2_K IQ3_XXS IQ3_XS Q3_K_S IQ3_S IQ3_M Q3_K_M "
    "Q3_K_L IQ4_XS Q4_K_S Q4_K_M Q5_K_S Q5_K_M Q6_K Q8_0"
)
_DRY_SIZE = re.compile(r"quant size\s*=\s*(\d+\.\d+) MiB")
_DRY_STEP = 0.01  # MiB, to which that is rounded
_UNFIT_ROWS = "not divisible"  # by a mix's blocks, so llama.cpp cannot make it of this model
_NEWER = "a newer llama.cpp does"


def require_programs() -> None:
    for program in (_QUANTIZE, _IMATRIX):
        _found(program)


def _found(program: str) -> Path:
    if not (path := shutil.which(program)):
        hint = "install llama.cpp, as with: conda install -c conda-forge llama.cpp"
        raise UserError(f"planning a GGUF file needs {program} on the PATH", hint=hint)
    return Path(path).absolute()


@dataclass(frozen=True)
class LlamaCpp:
    source: GgufFile
    folder: Path

    def measure_importance(self, text: str, tokens: int) -> None:
        """The mean square of what each column of each matrix multiplies."""
        write_atomically(self.folder / _TEXT, text)
        files = "-m", self._model, "-f", _TEXT, "-o", MEASURED_IMPORTANCE
        sizes = "-c", str(tokens), "-b", str(tokens), "-t", str(thread_count())
        self._run(_IMATRIX, *files, *sizes, "--no-ppl", "--no-escape", "--process-output")

    def complete_importance(self, added: Mapping[str, Array]) -> None:
        """With the columns of tensors that llama-imatrix passes over."""
        try:
            reader = gguf.GGUFReader(self.folder / MEASURED_IMPORTANCE)
        except (OSError, ValueError, LookupError):
            raise UserError(f"{_IMATRIX} did not write a GGUF file", hint=_NEWER) from None
        writer = gguf.GGUFWriter(self.folder / _IMPORTANCE, "imatrix")
        for key, field in reader.fields.items():
            if not key.startswith("GGUF.") and key != "general.architecture":
                writer.add_key_value(key, field.contents(), *field.types)
        tensors = {x.name: x.data for x in reader.tensors}
        for name, columns in added.items():
            tensors[f"{name}.in_sum2"] = columns.astype(np.float32)
            tensors[f"{name}.counts"] = np.ones(1, np.float32)
        for name, values in tensors.items():
            writer.add_tensor(name, values)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()

    def stock_sizes(self) -> dict[str, float]:
        """The least bytes that each stock mix's tensors take. Nothing is made, so this is quick.

        The importance must be complete: without one, some mixes take wider types.
        """
        sizes = {}
        for mix in _STOCK.split():
            try:
                said = self._run(_QUANTIZE, "--dry-run", "--imatrix", _IMPORTANCE, self._model, mix)
            except UserError as error:
                if _UNFIT_ROWS in error.cause:
                    continue
                raise
            if not (size := _DRY_SIZE.search(said)):
                raise UserError(f"{_QUANTIZE} --dry-run gave no size", hint=_NEWER)
            sizes[mix] = (float(size[1]) - _DRY_STEP) * 2**20
        return sizes

    def stock(self, name: str, mix: str) -> GgufFile:
        return self._quantized(name, mix)

    def mixed(self, name: str, types: Types, like: str | None = None) -> GgufFile:
        """A header must name a stock mix: that which this is `like`, or else the smallest."""
        rules = (f"^{re.escape(tensor)}$={type.lower()}\n" for tensor, type in types.items())
        write_atomically(self.folder / _TYPES, "".join(rules))
        file = self._quantized(name, like or "IQ1_S", "--tensor-type-file", _TYPES)
        for tensor, type in types.items():
            if (made := file.tensors[tensor].type) != type:
                raise UserError(f"{_QUANTIZE} made {made} of '{tensor}', and not {type}")
        return file

    def _quantized(self, name: str, mix: str, *options: str) -> GgufFile:
        made, threads = f"{name}.gguf", str(thread_count())
        self._run(_QUANTIZE, "--imatrix", _IMPORTANCE, *options, self._model, made, mix, threads)
        try:
            file = GgufFile.opened(self.folder / made)
        except UserError as error:
            raise UserError(f"{_QUANTIZE} wrote no usable file: {error.cause}") from None
        if file.tensors.keys() != self.source.tensors.keys():
            raise UserError(f"{_QUANTIZE} wrote a file with other tensors than the model's")
        return file

    @property
    def _model(self) -> str:
        """A whole path is never taken for an option."""
        return str(self.source.parts[0].absolute())

    def _run(self, program: str, *arguments: str) -> str:
        """All that it printed."""
        try:
            done = subprocess.run(
                [_found(program), *arguments],
                cwd=self.folder,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                check=False,
            )
        except OSError as error:
            raise UserError(f"{program} cannot be run: {error.strerror}") from None
        said = done.stdout.decode(errors="replace")
        if status := done.returncode:
            how = f"signal {-status}" if status < 0 else f"status {status}"
            last = "; ".join(line.strip()[:200] for line in said.strip().splitlines()[-2:])
            raise UserError(f"{program} failed with {how}: {last}".removesuffix(": "))
        return said
