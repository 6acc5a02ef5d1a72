"""Numbers that differ by feature: in a list, or by column name."""

import pytest

from tests.io.helpers import load

MOTOR = "id,RPM,volts,amps\n1,1200.3,11.93,0.417\n2,3400.7,24.11,-2.263\n"


@pytest.mark.parametrize(
    ("text", "keys", "features"),
    [
        (MOTOR, "columns: [amps, rpm]", ("amps", "RPM")),
        (MOTOR, "shape: [4, 1]", ("id", "RPM", "volts", "amps")),
        (MOTOR, "shape: [2, 2]", ()),
        ("1.5,2.5\n0.5,3.5\n", "shape: 2", ()),
    ],
)
def test_a_header_names_the_features(tmp_path, text, keys, features):
    (tmp_path / "x.csv").write_text(text)
    job = load(tmp_path, f"input: {{data: x.csv, {keys}}}\nlayers: [relu]")
    assert job.model.features == features
