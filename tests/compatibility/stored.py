"""Runs commands on the files that an earlier version wrote."""

import json
import shutil
from pathlib import Path

import pytest

from nnprec.cli import main


def runner(version, tmp_path, monkeypatch, capsys):
    """It gives the status and the JSON of a command, in a copy of that version's folder."""
    monkeypatch.chdir(shutil.copytree(Path(__file__).with_name(version), tmp_path / "stored"))

    def run(line):
        with pytest.raises(SystemExit) as ended:
            main([*line.split(), "--json"])
        out, err = capsys.readouterr()
        assert out or ended.value.code == 2, err
        return ended.value.code, json.loads(out or "null")

    return run


def fields(value, path=""):
    """The path of every key, at any depth."""
    if isinstance(value, list):
        return {path}.union(*(fields(item, path) for item in value))
    items = value.items() if isinstance(value, dict) else ()
    return {path}.union(*(fields(item, f"{path}.{key}") for key, item in items))
