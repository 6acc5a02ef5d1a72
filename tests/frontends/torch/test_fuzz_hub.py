"""A damaged Hugging Face folder is read, or refused with a UserError."""

import json
import shutil
from contextlib import suppress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from nnprec.errors import UserError
from nnprec.frontends.job import load_job
from tests.config.test_fuzz import fuzz
from tests.frontends.torch.tiny_models import LINES, built, saved

VALUES = [None, 0, -1, 3, 1.5, "", "x", True, [], [1], ["x"], {}, {"x": 1}]
KEYS = ["auto_map", "quantization_config", "pad_token_id", "is_encoder_decoder", "model_max_length"]


def spoil(random, folder):
    path = random.choice([*sorted(folder.iterdir()), *[folder / "config.json"] * 3])
    content = path.read_bytes()
    if path.suffix == ".json" and random.random() < 0.8:
        keys = json.loads(content)
        keys[random.choice([*keys, *KEYS])] = random.choice(VALUES)
        keys.pop(random.choice([*keys, *[""] * 3 * len(keys)]), None)
        path.write_text(json.dumps(keys))
    elif random.random() < 0.2:
        path.unlink()
    else:
        cut, text = content[: random.randrange(len(content))], content.decode(errors="ignore")
        path.write_bytes(
            random.choice([b"", b"[]", cut, text.encode("utf-8-sig"), text.encode("utf-16")])
        )


@pytest.fixture(scope="module")
def sound(tmp_path_factory):
    saved(built("LlamaForCausalLM"), folder := tmp_path_factory.mktemp("llama"))
    return folder


@settings(fuzz, max_examples=fuzz.max_examples // 6)
@given(random=st.randoms(use_true_random=True))
def test_a_damaged_folder(sound, tmp_path_factory, random):
    spoil(random, folder := shutil.copytree(sound, tmp_path_factory.mktemp("spoilt") / "model"))
    with suppress(UserError):
        model = load_job(f"hf:{folder}", dtypes=["float32"], text=LINES).model
        assert model.samples.count == len(LINES)


@pytest.mark.parametrize("name", ["config.json", "tokenizer.json", "tokenizer_config.json"])
def test_a_file_with_a_byte_order_mark_is_named(sound, tmp_path, name):
    path = shutil.copytree(sound, tmp_path / "model") / name
    path.write_text(path.read_text("utf-8"), "utf-8-sig")
    with pytest.raises(UserError, match="no byte-order mark") as caught:
        load_job(f"hf:{path.parent}", text=LINES)
    assert caught.value.place == str(path)


def test_a_slip_in_a_file_is_placed_and_not_blamed_on_its_encoding(sound, tmp_path):
    path = shutil.copytree(sound, tmp_path / "model") / "config.json"
    path.write_text('{\n"model_type" "llama"}')
    with pytest.raises(UserError, match="not valid JSON") as caught:
        load_job(f"hf:{path.parent}", text=LINES)
    assert (caught.value.place, caught.value.hint) == (f"{path}:2", None)
