"""An odd GGUF file or quantised checkpoint gives a report, or a UserError with a place."""

import json
import shutil
import warnings

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

torch = pytest.importorskip("torch")
pytest.importorskip("compressed_tensors")

from safetensors.torch import load_file, save_file  # noqa: E402

import nnprec  # noqa: E402
from nnprec.errors import UserError  # noqa: E402
from tests.config.test_fuzz import fuzz  # noqa: E402
from tests.frontends.torch.gguf_files import tiny, write_gguf  # noqa: E402
from tests.frontends.torch.quantised import compress  # noqa: E402
from tests.frontends.torch.test_fuzz_hub import VALUES  # noqa: E402
from tests.frontends.torch.test_quantised import packed  # noqa: E402

DATA = {"input_ids": np.arange(8).reshape(2, 4)}
SETTINGS = """
    context_length embedding_length block_count feed_forward_length attention.head_count
    attention.head_count_kv attention.key_length attention.layer_norm_rms_epsilon rope.freq_base
    rope.scaling.factor rope.scaling.original_context_length attention.sliding_window
    attn_logit_softcapping
"""
NUMBERS = [0, 1, 3, 2**31, 2**32 - 1, 0.0, -1.0, 0.5, 1e38, float("inf"), float("nan"), "", "4"]
CHANGES = {
    "shorter": lambda x: x[:-1],
    "narrower": lambda x: x[..., :-1],
    "one": lambda x: x[:1],
    "empty": lambda x: x[:0],
    "flat": lambda x: x.flatten(),
    "zeros": lambda x: x * 0,
    "negative": lambda x: -x,
    "huge": lambda x: x * 0 + 60000,
    "not finite": lambda x: x / 0,
    "floats": lambda x: x.float(),
    "integers": lambda x: x.long(),
}
seldom = settings(fuzz, max_examples=fuzz.max_examples // 10)


def answer(model, **options):
    try:
        with warnings.catch_warnings(action="error", category=RuntimeWarning):
            assert nnprec.analyze(model, **options).to_text()
    except UserError as error:
        assert error.place, error


@pytest.fixture(scope="module")
def sound(tmp_path_factory):
    folder = tmp_path_factory.mktemp("quantised")
    for method in ("gptq", "awq"):
        packed(tiny(), folder / method, method)
    compress(tiny(), "W4A16", folder / "compressed", group=16)
    return folder


@seldom
@given(
    kind=st.sampled_from(["llama", "gemma2"]),
    key=st.sampled_from(SETTINGS.split()),
    value=st.sampled_from(NUMBERS),
)
def test_an_odd_setting_of_a_gguf_file(tmp_path, kind, key, value):
    path = write_gguf(tiny(kind), tmp_path / "a.gguf", type="Q8_0", settings={key: value})
    answer(path, text=["The cat sat."], original=tiny(kind))


@seldom
@given(random=st.randoms(use_true_random=True))
def test_a_damaged_byte_of_a_gguf_file(tmp_path, random):
    path = write_gguf(tiny(), tmp_path / "a.gguf", type="Q8_0")
    content = bytearray(path.read_bytes())
    content[random.randrange(random.choice([1000, 8000, len(content)]))] = random.randrange(256)
    path.write_bytes(content)
    answer(path, text=["The cat sat."], original=tiny())


@seldom
@given(random=st.randoms(use_true_random=True))
def test_a_damaged_checkpoint(sound, tmp_path_factory, random):
    source = random.choice(sorted(sound.iterdir()))
    folder = shutil.copytree(source, tmp_path_factory.mktemp("spoilt") / source.name)
    if random.random() < 0.4:
        config = json.loads((folder / "config.json").read_text())
        keys = config["quantization_config"]
        if "config_groups" in keys and random.random() < 0.7:
            keys = keys["config_groups"]["group_0"]["weights"]
        keys[random.choice([*keys])] = random.choice(VALUES)
        (folder / "config.json").write_text(json.dumps(config))
    else:
        state = load_file(folder / "model.safetensors")
        name = random.choice([x for x in sorted(state) if "up_proj" in x])
        state[name] = CHANGES[random.choice([*CHANGES])](state[name]).contiguous()
        save_file(state, folder / "model.safetensors", {"format": "pt"})
    answer(f"hf:{folder}", data=DATA, original=tiny())
