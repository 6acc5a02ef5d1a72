import os

import pytest

from nnprec.errors import UserError
from nnprec.files import write_atomically


@pytest.mark.parametrize("link", [None, os.symlink, os.link])
def test_an_input_is_never_overwritten(tmp_path, link):
    source = target = tmp_path / "net.yaml"
    source.write_text("mine")
    if link:
        link(source, target := tmp_path / "report.json")
    with pytest.raises(UserError, match="is an input"):
        write_atomically(target, "report", [source])
    assert source.read_text() == "mine"


def test_an_interrupt_leaves_the_old_file_and_nothing_else(tmp_path, monkeypatch):
    def interrupt(_):
        raise KeyboardInterrupt

    write_atomically(tmp_path / "report", "old")
    monkeypatch.setattr(os, "fsync", interrupt)
    with pytest.raises(KeyboardInterrupt):
        write_atomically(tmp_path / "report", "new")
    assert [file.read_text() for file in tmp_path.iterdir()] == ["old"]


def test_links_and_permissions_survive(tmp_path):
    real, link = tmp_path / "real", tmp_path / "link"
    real.touch(0o600)
    link.symlink_to(real)
    write_atomically(link, b"new")
    assert (link.is_symlink(), real.read_text(), real.stat().st_mode & 0o777) == (
        True,
        "new",
        0o600,
    )


@pytest.mark.parametrize(("name", "cause"), [(".", "a folder"), ("no/report", "does not exist")])
def test_a_place_that_cannot_be_written(tmp_path, name, cause):
    with pytest.raises(UserError, match=cause):
        write_atomically(tmp_path / name, "")
