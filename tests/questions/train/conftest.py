import json

import numpy as np
import pytest


@pytest.fixture
def write(tmp_path):
    """Writes a network's file, with its inputs, targets and any first weights beside it."""

    def write(layers, x, y, weights=None, precision=None, **train):
        np.savez(tmp_path / "set.npz", x=x, y=y)
        config = {
            "input": {"data": "set.npz"},
            "layers": layers,
            "train": {"targets": "set.npz", **train},
            **({"precision": precision} if precision else {}),
        }
        if weights:
            np.savez(tmp_path / "start.npz", **weights)
            config["weights"] = "start.npz"
        path = tmp_path / "net.yaml"
        path.write_text(json.dumps(config, indent=1))
        return path

    return write
