"""Holds nnprec's reading of quantised language models against llama.cpp and the libraries.

python -m benchmarks.checkpoints PART [MODEL] [--text FILE] [--samples 4] [--only NAME,...]
                                             [--blocks N]

`architectures` runs tiny files in llama.cpp. `types` judges each file that llama-quantize makes of
MODEL, `libraries` each library's checkpoint of it, and `mistakes` plants some in a Llama.
"""

import argparse
import copy
import importlib.util
import re
import shutil
import subprocess
import sys
import tempfile
from contextlib import contextmanager, redirect_stdout
from dataclasses import replace
from pathlib import Path

import gguf
import numpy as np
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import nnprec
from benchmarks.quantisers import QUANTISERS
from nnprec.config.file import HubName
from nnprec.diagnose.diagnosis import diagnose_without_causes
from nnprec.frontends.job import load_job
from nnprec.frontends.original import with_original
from nnprec.frontends.torch.huggingface.dequantising import dequantised
from nnprec.frontends.torch.huggingface.gguf_model import gguf_tokenizer
from nnprec.frontends.torch.huggingface.hub import load_gguf, load_hub
from nnprec.frontends.torch.huggingface.stored import checkpoint_of
from nnprec.questions.analyze.analysis import Setup, checked_measurement
from nnprec.questions.analyze.summary import summarize, with_shares
from tests.frontends.torch.gguf_files import KINDS, tiny, write_gguf
from tests.frontends.torch.quantised import MISTAKES, kl, log_probabilities, restored

SMOLLM2, GPT2 = "HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2"
TEXT = Path(__file__).parents[1] / "docs" / "method.md"
TOKENS, MORE_SAMPLES = 64, 16
KL_GAP, LLAMA_GAP = 0.15, 0.02
_RUNNING_MEAN = r"^ *(\d+)(?: +\S+ ± +\S+){2} +(\S+) ±"  # the chunk, and the KL divergence
TYPES = """
    Q8_0 Q6_K Q5_K_M Q5_K_S Q5_1 Q5_0 Q4_K_M Q4_K_S Q4_1 Q4_0 IQ4_NL IQ4_XS MXFP4_MOE Q3_K_L Q3_K_M
    Q3_K_S IQ3_M IQ3_S IQ3_XS IQ3_XXS Q2_K Q2_K_S IQ2_M IQ2_S IQ2_XS IQ2_XXS IQ1_M IQ1_S TQ2_0 TQ1_0
    Q1_0 F16 BF16
"""


def llama(program, *arguments):
    command = [f"llama-{program}", *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, errors="replace", check=True)
    return done.stdout + done.stderr


def perplexity(path, text, samples, base, *more):
    """With its cache in float32, so that only the weights and its kernels differ."""
    options = "-t", 1, "-c", TOKENS, "-b", TOKENS, "-fa", "off", "-ctk", "f32", "-ctv", "f32"
    files = "-m", path, "-f", text, "--kl-divergence-base", base
    return llama("perplexity", *files, "--chunks", samples, *options, *more)


def read_base(path):
    """Its tokens, and the log-probabilities after each in the second half but the last."""
    length, classes, samples = map(int, np.fromfile(path, np.int32, 3, offset=8))
    tokens = np.fromfile(path, np.int32, samples * length, offset=20).reshape(samples, length)
    rows = np.fromfile(path, np.uint16, offset=20 + tokens.nbytes)
    rows = rows.reshape(samples, length - length // 2 - 1, -1)
    scales = rows[..., :4].copy().view(np.float32)
    return tokens.astype(np.int64), rows[..., 4 : 4 + classes] * scales[..., :1] + scales[..., 1:]


@contextmanager
def scratch():
    with tempfile.TemporaryDirectory() as folder:
        yield Path(folder)


def has_llama_cpp():
    if not (found := shutil.which("llama-quantize")):
        print("Skipped: llama.cpp is not on the PATH. conda-forge has it.", file=sys.stderr)
    return found


def architectures(text=TEXT, **_):
    if not has_llama_cpp():
        return
    for kind, keys in KINDS.items():
        with scratch() as folder:
            path = write_gguf(tiny(**keys), folder / "a.gguf")
            perplexity(path, text, 2, folder / "base")
            tokens, theirs = read_base(folder / "base")
            ours = log_probabilities(load_gguf(path).function, tokens)[:, TOKENS // 2 : -1]
            gap = float(abs(ours.numpy() - theirs).max())
        yield f"{kind}, log-probabilities", f"within {gap:.4f}", "llama.cpp's ± 0.01", gap < 0.01


def opened(model, folder, **how):
    module = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    pre = "smollm" if "smollm" in model.lower() else "gpt-2"
    tokenizer = AutoTokenizer.from_pretrained(model)
    return module, write_gguf(module, folder / "wide.gguf", tokenizer, pre=pre, **how)


def with_weights_of(path, module):
    """Of a file in float32, with the converter's two changes of layout undone."""
    module, config = copy.deepcopy(module), module.config
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH[config.model_type.upper()], 1000)
    tensors = {x.name: x for x in gguf.GGUFReader(path).tensors}
    for name, parameter in module.named_parameters():
        values = np.array(tensors[names.get_name(name, (".weight", ".bias"))].data)
        if config.model_type == "gpt2" and ".h." in name:
            values = values.T
        if re.search("[qk]_proj", name):
            pairs = values.reshape(-1, config.head_dim // 2, 2, values.shape[1])
            values = pairs.swapaxes(1, 2).reshape(values.shape)
        parameter.data.copy_(torch.from_numpy(values))
    return module


class Traced:
    """Files that differ only in their weights share one trace. With no real run and no search for
    causes, that gives the figures of `analyze` in a third of its time.
    """

    def __init__(self, path, original, tokens):
        self._job = load_job(path, original={"module": original}, data={"input_ids": tokens})

    def _model(self, module):
        model, original = (replace(x, witness=None) for x in self._job.model.parts)
        values = {name: {"value": x.detach().numpy()} for name, x in module.named_parameters()}
        nodes = (
            replace(x, attrs={**x.attrs, **values.get(x.attrs["name"], {})})
            if x.is_parameter
            else x
            for x in model.graph.nodes
        )
        graph = replace(model.graph, nodes=(*nodes,))
        return with_original(
            replace(model, graph=graph, checkpoint=checkpoint_of(module)), original
        )

    def report(self, path):
        model = self._model(load_gguf(path).function)
        checked = checked_measurement(model, self._job.precisions(()), Setup())
        (figures,) = checked.figures(shares_only=True)
        run = summarize(figures, checked.digits.caps)
        findings, sources = diagnose_without_causes(figures, run)
        return checked.report([replace(with_shares(figures, run, sources), findings=findings)])


def judged(name, report, real, loaded, original, tokens, other_tokens):
    """`real` is the quantised model's KL divergence, and `loaded` has its dequantised weights."""
    run = report.runs[0]
    ours = run.output.kl_divergence
    met = abs(ours - real) <= KL_GAP * real + 1e-9
    yield f"{name}, KL", f"{ours:.3e}", f"{real:.3e} ± {KL_GAP:.0%}", met
    accused = [f"{x.name} ({x.fault.kind})" for x in run.tensors if x.fault]
    accused = accused or [x.layer for x in run.findings if x.code == "conversion"]
    yield f"{name}, accused", ", ".join(accused[:4]) or "none", "none", not accused
    whole = sum(x.share for x in run.tensors)
    if loaded is None or whole < 0.5:  # the activations lose more than the weights
        return
    shares = {x.parameter: x.share / whole for x in run.tensors if x.share > 1e-3}
    half = nearest_half(shares)
    held = sum(map(shares.get, half))
    wanted = 0.5 if abs(held - 0.5) < 0.05 else held  # one tensor may hold far more than half
    mended = restored(loaded, original, half)

    def restoring(what, tokens):
        true = log_probabilities(original, tokens)
        removed = 1 - kl(true, mended, tokens) / kl(true, loaded, tokens)
        goal = f"{wanted - 0.1:.0%} to {wanted + 0.1:.0%}"
        return f"{name}, {what}", f"removes {removed:.0%}", goal, abs(removed - wanted) <= 0.1

    yield (row := restoring(f"restoring {held:.0%} of the share", tokens))
    if not row[-1]:  # this tells a wrong share from errors that happen to cancel at a few tokens
        yield restoring(f"those, on {other_tokens.size:,} other tokens", other_tokens)


def nearest_half(shares):
    """The largest that still fit in a half, or else the largest alone."""
    ranked, fitting = sorted(shares, key=shares.get, reverse=True), []
    for name in ranked:
        if sum(map(shares.get, [*fitting, name])) <= 0.51:
            fitting.append(name)
    return min(fitting, ranked[:1], key=lambda names: abs(sum(map(shares.get, names)) - 0.5))


def pieces(tokenizer, text, samples):
    """The samples, then tokens to calibrate on, and then some that neither has seen."""
    count = samples + 2 * MORE_SAMPLES
    tokens = np.array(tokenizer(text.read_text())["input_ids"][: count * TOKENS])
    return np.split(tokens.reshape(count, TOKENS), [samples, samples + MORE_SAMPLES])


def types(model, text=TEXT, samples=4, only=()):
    if not has_llama_cpp():
        return
    with scratch() as folder:
        module, wide = opened(model, folder)
        names = "base", "importance.gguf", "a.gguf", "widened.gguf"
        base, importance, path, widened = (folder / x for x in names)
        perplexity(wide, text, samples, base)
        options = "-t", 1, "-c", TOKENS, "--chunk", samples, "--chunks", 8
        llama("imatrix", "-m", wide, "-f", text, "-o", importance, *options)
        tokens, _ = read_base(base)
        own, _, others = pieces(gguf_tokenizer(wide), text, samples)
        same = np.array_equal(own, tokens)
        yield "The file's tokenizer", "agrees" if same else "differs", "llama.cpp's tokens", same
        true, traced = log_probabilities(module, tokens), Traced(wide, module, tokens)
        for type in only or TYPES.split():
            try:
                llama("quantize", "--imatrix", importance, wide, path, type, 1)
            except subprocess.CalledProcessError as error:  # Q1_0 needs rows that divide by 128
                print(f"Skipped {type}: {error.stderr.splitlines()[-1]}", file=sys.stderr)
                continue
            llama("quantize", "--allow-requantize", path, widened, "F32", 1)
            report, loaded = traced.report(path), with_weights_of(widened, module)
            by_place = (true.exp() * (true - log_probabilities(loaded, tokens))).sum(-1)
            yield from judged(type, report, float(by_place.mean()), loaded, module, tokens, others)
            said = perplexity(path, text, samples, base, "--kl-divergence")
            # On a busy machine it may exit before it has printed its last lines.
            for count, theirs in re.findall(_RUNNING_MEAN, said, re.MULTILINE)[-1:]:
                late = float(by_place[: int(count), TOKENS // 2 : -1].mean())
                met = abs(float(theirs) - late) <= LLAMA_GAP * late + 1e-5  # it prints five places
                yield f"{type}, llama-perplexity", theirs, f"{late:.5f} ± {LLAMA_GAP:.0%}", met


def libraries(model, text=TEXT, samples=4, only=()):
    """The oracle is the library's own module, really running."""
    module = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    tokens, calibration, others = pieces(AutoTokenizer.from_pretrained(model), text, samples)
    true, data = log_probabilities(module, tokens), {"input_ids": tokens}
    for name in only or QUANTISERS:
        package, quantise = QUANTISERS[name]
        if not importlib.util.find_spec(package):
            print(f"Skipped {name}: {package} is not installed.", file=sys.stderr)
            continue
        with scratch() as folder:
            with redirect_stdout(sys.stderr):
                real = kl(true, quantise(model, folder, calibration), tokens)
            source = f"hf:{folder}"
            report = nnprec.analyze(source, original=module, data=data)
            loaded = dequantised(load_hub(HubName(str(folder)), 0)[0]).function.float()
            loaded = None if report.runs[0].scaled else loaded
            original = folded(source, module, data) if "AWQ" in name else module
            yield from judged(name, report, real, loaded, original, tokens, others)


def folded(source, module, data):
    """One of AWQ's tensors can be restored only to the original's with the same scales."""
    graph = load_job({"module": source}, original={"module": module}, data=data).model.graph
    values = {x.attrs["name"]: x.value for x in graph.original.nodes if x.is_parameter}
    module = copy.deepcopy(module)
    for name, parameter in module.named_parameters():
        parameter.data.copy_(torch.tensor(values[name]))
    return module


def mistakes(model, only=(), **_):
    """They are in different tensors, so one file holds them all, and two wrong settings too."""
    if not has_llama_cpp():
        return

    def edit(tensors):
        for mistake in MISTAKES:
            mistake.plant(tensors)

    settings = {"rope.freq_base": 5e5, "attention.layer_norm_rms_epsilon": 1e-4}
    with scratch() as folder:
        module, wide = opened(model, folder, edit=edit, settings=settings)
        for type in only or ("Q8_0", "Q4_K_M"):
            llama("quantize", wide, path := folder / "a.gguf", type, 1)
            data = {"input_ids": np.arange(8)[None]}
            found = load_job(path, original={"module": module}, data=data).model
            faults = {x.name: x.fault.kind for x in found.tensors if x.fault}
            missed = [x.tensors[0] for x in MISTAKES if not faults.keys() >= {*x.tensors}]
            got = f"{len(MISTAKES) - len(missed)} of {len(MISTAKES)} {' '.join(missed)}"
            yield f"{type}, mistakes named by tensor", got, "19 or more", len(missed) <= 1
            right = sum(faults.get(x.tensors[0]) == x.kind for x in MISTAKES)
            yield f"{type}, and by kind", str(right), "19 or more", right >= len(MISTAKES) - 1
            others = sorted(faults.keys() - {name for x in MISTAKES for name in x.tensors})
            yield f"{type}, others accused", ", ".join(others) or "none", "none", not others
            named = {x.name.removeprefix("llama.") for x in found.changed_settings}
            yield f"{type}, settings named", str(len(named)), "2", named == settings.keys()


def first_blocks(model, count, folder):
    """A shorter copy of a model, which GPTQ and AWQ quantise in minutes on a CPU."""
    AutoModelForCausalLM.from_pretrained(model, num_hidden_layers=count).save_pretrained(folder)
    AutoTokenizer.from_pretrained(model).save_pretrained(folder)
    return str(folder)


def main():
    parts = {x.__name__: x for x in (architectures, types, libraries, mistakes)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=parts)
    parser.add_argument("model", nargs="?", default=SMOLLM2)
    parser.add_argument("--text", type=Path, default=TEXT)
    parser.add_argument("--samples", type=int, default=4)
    parser.add_argument("--only", type=lambda x: x.split(","), default=())
    parser.add_argument("--blocks", type=int, help="keep only the model's first so many")
    options, missed = vars(parser.parse_args()), 0
    with scratch() as folder:
        if blocks := options.pop("blocks"):
            options["model"] = first_blocks(options["model"], blocks, folder)
        for what, got, wanted, met in parts[options.pop("part")](**options):
            print(f"{what:48} {got:24} {wanted:20} {'ok' if met else 'MISSED'}", flush=True)
            missed += not met
    sys.exit(1 if missed else 0)


if __name__ == "__main__":
    main()
