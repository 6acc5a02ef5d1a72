"""PyTorch's private parts are named in one file, which refuses a PyTorch that lacks one."""

import re
import runpy
from pathlib import Path

import pytest
import torch

import nnprec
from nnprec.frontends.torch import private


@pytest.mark.parametrize(
    ("owner", "name", "said"),
    [
        (torch.library, "_scoped_library", "torch.library._scoped_library"),
        (torch.amp.autocast_mode, "_cast", "torch.amp.autocast_mode._cast"),
    ],
)
def test_a_missing_part_is_named(owner, name, said, monkeypatch):
    monkeypatch.delattr(owner, name)
    with pytest.raises(nnprec.UserError, match=f"has no {said}, which nnprec needs.*pip install"):
        runpy.run_path(private.__file__)


def test_no_other_file_reaches_into_them():
    imports, names = r"^\s*from torch\S*\.(_|experimental)", r'(?<![\w"])torch(\.\w+)*\._[^_]'
    pattern = re.compile(f"{imports}|{names}", re.M)
    sources = Path(nnprec.__file__).parent.rglob("*.py")
    found = [x.name for x in sources if pattern.search(x.read_text(encoding="utf-8"))]
    assert not found
