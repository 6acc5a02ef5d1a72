"""Whatever a file holds, it is read or refused with a UserError."""

import io
import json
import os
from contextlib import suppress

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from safetensors.numpy import save

from nnprec.config.layers import TYPES
from nnprec.errors import UserError
from nnprec.examples import example_names, example_text
from tests.data.test_table import SAVED
from tests.loading import load, output, samples

fuzz = settings(
    max_examples=int(os.environ.get("FUZZ_EXAMPLES", 60)),
    derandomize=True,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)

MARKS = [*"[]{}:,;-#&*!|>'\"%?.=\n\r\t 0\0", "<<: ", "~", "\\U", "%YAML 9.9\n", "!!int ", "nan"]
SMALL = st.integers(-1, 4)
VALUES = st.one_of(
    SMALL,
    st.lists(SMALL, max_size=3),
    st.sampled_from(["same", "input", "relu", ["input", "input"], ["relu"], True, None, {}, 1e30]),
)


@st.composite
def damaged(draw, originals):
    content = draw(st.sampled_from(originals))
    for _ in range(draw(st.integers(1, 4))):
        start = draw(st.integers(0, len(content)))
        insert = draw(st.sampled_from(MARKS).map(str.encode) | st.binary(max_size=2))
        content = content[:start] + insert + content[start + draw(st.integers(0, 3)) :]
    return content


@st.composite
def layers(draw):
    kind = draw(st.sampled_from(sorted(TYPES)))
    fields = {key: field for key, field in TYPES[kind].model_fields.items() if key != "type"}
    required = {key: st.integers(1, 3) for key in fields if fields[key].is_required()}
    extra = draw(st.dictionaries(st.sampled_from(sorted(fields)), VALUES, max_size=2))
    return {"type": kind, **draw(st.fixed_dictionaries(required)), **extra}


def binary_files():
    table, npy, npz = np.ones((2, 3), np.float32), io.BytesIO(), io.BytesIO()
    np.save(npy, table)
    np.savez_compressed(npz, x=table)
    return {"npy": npy.getvalue(), "npz": npz.getvalue(), "safetensors": save({"x": table})}


@fuzz
@given(
    damaged(
        [
            example_text(name).partition("\nname:")[2].partition("\n")[2].encode()
            for name in example_names()
        ]
    )
)
def test_damaged_yaml(tmp_path, content):
    with suppress(UserError):
        assert load(tmp_path, content).precisions(["float32"])


@fuzz
@given(
    st.lists(st.integers(1, 4), min_size=1, max_size=3), st.lists(layers(), min_size=1, max_size=2)
)
def test_a_network_that_loads_also_runs(tmp_path, shape, network):
    with suppress(UserError):
        job = load(tmp_path, json.dumps({"input": shape, "layers": network}), samples=2)
        (last,) = job.model.graph.outputs.values()
        assert output(job.model).shape == (2, *job.model.graph.nodes[last].shape[1:])


@pytest.mark.parametrize("ending", ["csv", "npy", "npz", "safetensors"])
@fuzz
@given(data=st.data())
def test_damaged_data(tmp_path, ending, data):
    originals = [f.read_bytes() for f in SAVED] if ending == "csv" else [binary_files()[ending]]
    (tmp_path / f"x.{ending}").write_bytes(data.draw(damaged(originals)))
    with suppress(UserError):
        job = load(tmp_path, f"input: {{data: x.{ending}}}\nlayers: [relu]")
        assert np.isfinite(samples(job)).all()


@fuzz
@given(st.text('0012,,;.\n\n"# -e\ta', max_size=30))
def test_any_text_as_csv(tmp_path, text):
    (tmp_path / "x.csv").write_text(text)
    with suppress(UserError):
        assert np.isfinite(samples(load(tmp_path, "input: {data: x.csv}\nlayers: [relu]"))).all()


@fuzz
@given(
    rows=st.integers(2, 5).flatmap(
        lambda n: st.lists(st.lists(st.floats(-1e6, 1e6), min_size=n, max_size=n), min_size=1)
    ),
    marks=st.sampled_from([",.", ";.", ";,", "\t.", "\t,", " .", "|."]),
    title=st.sampled_from(["", "Export\n\n", "Run 3 of 4\n"]),
    header=st.booleans(),
)
def test_a_saved_table_reads_back(tmp_path, rows, marks, title, header):
    lines = [[f"c{i}" for i in range(len(rows[0]))]] * header
    lines += [[repr(value).replace(".", marks[1]) for value in row] for row in rows]
    (tmp_path / "x.csv").write_text(title * header + "\n".join(map(marks[0].join, lines)))
    try:
        job = load(tmp_path, "input: {data: x.csv}\nlayers: [relu]")
    except UserError as error:
        assert "thousands separator" in error.cause
    else:
        assert samples(job).tolist() == rows
