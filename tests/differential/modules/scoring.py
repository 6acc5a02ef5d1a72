"""Runs `nnprec.check` on a module, holds its verdict against PyTorch, and sees what it left."""

import torch

import nnprec
from tests.differential.modules.cases import Built, Case
from tests.differential.modules.oracle import Oracle, call, tensors_in
from tests.differential.scoring import Score, wrong_verdict


def bits(tensors) -> dict:
    return {
        name: (type(x), x.dtype, x.shape, x.detach().double().numpy().tobytes())
        for name, x in tensors
    }


def state(built: Built) -> dict:
    """The random state, the samples, and every attribute of every module."""
    found = bits([("random state", torch.get_rng_state()), *built.inputs.items()])
    for path, module in built.module.named_modules():
        for name, value in vars(module).items():
            size = len(value) if isinstance(value, list | dict) else None
            found[f"{path}.{name}"] = id(value), size
            if name != "_modules":
                found |= bits(tensors_in(value, f"{path}.{name}")) if holds_tensors(value) else {}
    return found


def holds_tensors(value) -> bool:
    items = value.values() if isinstance(value, dict) else value if isinstance(value, list) else []
    return any(isinstance(each, torch.Tensor) for each in [value, *items])


def next_results(built: Built) -> dict:
    """What the user would get from the module now, in the mode that it is in."""
    torch.manual_seed(0)
    try:
        return bits(call(built.module, built.inputs).items())
    except (RuntimeError, ValueError) as error:
        return {"error": type(error)}


def differing(before: dict, after: dict) -> list[str]:
    return [name for name in before | after if before.get(name) != after.get(name)]


def score(case: Case) -> Score:
    oracle, expected = Oracle(case), next_results(case.build())
    # With no device, nnprec goes by the worse of CUDA's kernels and the CPU's.
    verdict = "close" if oracle.verdict == "pass" and not case.device else oracle.verdict
    result = Score(case.seed, case.hazard.__name__, verdict, raises=bool(oracle.error))
    built = case.build()
    before = state(built)
    try:
        report = nnprec.check(
            built.module,
            data=built.inputs,
            dtype="declared" if case.declared else case.dtype,
            device=case.device,
            budget=case.budget,
        )
    except nnprec.UserError as error:
        result.misses["refused"] = str(error)
    except Exception as error:  # a crash is one case's miss, and the rest go on
        result.misses["no verdict"] = repr(error)
    else:
        result.report = report.to_text(width=100)
        result.corrected = any(each.code == "kernel_differs" for each in report.runs[0].findings)
        if verdict != "close":
            result.misses |= wrong_verdict(report, oracle)
    if changed := differing(before, state(built)) or differing(expected, next_results(built)):
        result.misses["changed"] = ", ".join(changed)
    return result
