"""Each library quantises a model, saves it in a folder, and gives the module that it would run."""

from contextlib import chdir
from functools import partial
from pathlib import Path

import torch
import transformers
from transformers import AutoModelForCausalLM

from tests.frontends.torch.quantised import compress


def _by_transformers(model, folder, config, dtype):
    keys = {"dtype": dtype, "device_map": "cpu"}
    AutoModelForCausalLM.from_pretrained(model, quantization_config=config, **keys).save_pretrained(
        folder
    )
    return AutoModelForCausalLM.from_pretrained(folder, **keys)


def _bitsandbytes(model, folder, _, **keys):
    return _by_transformers(model, folder, transformers.BitsAndBytesConfig(**keys), torch.bfloat16)


def _torchao(model, folder, _, make):
    from torchao import quantization

    config = transformers.TorchAoConfig(make(quantization))
    return _by_transformers(model, folder, config, torch.bfloat16)


def _compressed(model, folder, _, scheme):
    compress(AutoModelForCausalLM.from_pretrained(model, dtype=torch.bfloat16), scheme, folder)
    return AutoModelForCausalLM.from_pretrained(folder)


def _gptqmodel(model, folder, calibration, method, **keys):
    model = str(Path(model).resolve()) if Path(model).is_dir() else model
    with chdir(folder):  # it writes a folder of logs wherever it runs
        import gptqmodel

        config = getattr(gptqmodel, f"{method}Config")(offload_to_disk=False, **keys)
        quantiser = gptqmodel.GPTQModel.load(model, config)
        rows = [{"input_ids": x, "attention_mask": [1] * len(x)} for x in calibration.tolist()]
        quantiser.quantize(rows)
        quantiser.save(str(folder))
        backend = gptqmodel.BACKEND[f"{method}_TORCH"]
        return gptqmodel.GPTQModel.load(str(folder), backend=backend, device="cpu").model


def _int4(q):
    return q.IntxWeightOnlyConfig(torch.int4, q.granularity.PerGroup(32))


_FOUR = partial(_bitsandbytes, load_in_4bit=True)
_NF4 = {"bnb_4bit_quant_type": "nf4", "bnb_4bit_compute_dtype": torch.bfloat16}
_GPTQ = partial(_gptqmodel, method="GPTQ", group_size=64)
_ACT_ORDER = {"desc_act": True, "act_group_aware": False}

# The package that each needs, and the function.
QUANTISERS = {
    "GPTQ": ("gptqmodel", partial(_GPTQ, bits=4, **_ACT_ORDER)),
    "GPTQ 3 bits": ("gptqmodel", partial(_GPTQ, bits=3, sym=False)),
    "AWQ": ("gptqmodel", partial(_gptqmodel, method="AWQ", bits=4, group_size=64, sym=False)),
    **{
        f"compressed-tensors {x}": ("compressed_tensors", partial(_compressed, scheme=x))
        for x in ("W4A16", "W4A16_ASYM", "NVFP4A16", "W8A8", "FP8_DYNAMIC")
    },
    "bitsandbytes nf4": ("bitsandbytes", partial(_FOUR, bnb_4bit_use_double_quant=True, **_NF4)),
    "bitsandbytes fp4": ("bitsandbytes", _FOUR),
    "bitsandbytes int8": (
        "bitsandbytes",
        partial(_bitsandbytes, load_in_8bit=True, llm_int8_threshold=0.0),
    ),
    "torchao int4": ("torchao", partial(_torchao, make=_int4)),
    "torchao int8": ("torchao", partial(_torchao, make=lambda q: q.Int8WeightOnlyConfig())),
    "torchao float8": ("torchao", partial(_torchao, make=lambda q: q.Float8WeightOnlyConfig())),
    "torchao W8A8": (
        "torchao",
        partial(_torchao, make=lambda q: q.Int8DynamicActivationInt8WeightConfig()),
    ),
}
