import io
import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import save, save_file

from nnprec.config.document import as_array
from nnprec.config.input import InputConfig
from nnprec.data.inputs import InputSpec, load_samples
from nnprec.engine.model import Model, StoredSamples
from nnprec.errors import UserError
from nnprec.reference.calibration import calibration_samples
from nnprec.report.assumptions import in_words

X = InputSpec("x", (3,))
IDS = InputSpec("ids", (None,), integer=True, limit=10)
MASK = InputSpec("mask", (None,), integer=True)
TABLE = np.arange(12.0).reshape(4, 3)


def loaded(specs=(X,), seed=0, **keys):
    return load_samples(specs, InputConfig(**keys), seed)


def read(specs=(X,), **keys):
    samples = loaded(specs, **keys).samples
    return samples.read(0, samples.count)[specs[0].name]


def saved(writer, *arrays, **named):
    writer(buffer := io.BytesIO(), *arrays, **named)
    return buffer.getvalue()


LYING = saved(np.save, TABLE).replace(b"(4, 3), }" + b" " * 12, b"(4000000000000, 3), }")


def test_a_drawn_sample_depends_on_neither_the_range_nor_the_count():
    spec = InputSpec("x", (1000,))
    whole, more = read([spec], samples=50), loaded([spec], samples=999).samples
    with ThreadPoolExecutor(4) as pool:
        parts = pool.map(lambda start: more.read(start, start + 5)["x"], range(0, 50, 5))
    assert np.array_equal(np.concatenate(list(parts)), whole)
    assert len(np.unique(whole)) == whole.size
    assert not np.isin(read([spec], seed=1, samples=50), whole).any()


def test_drawn_inputs_have_digits_past_float64():
    x = read(samples=10_000, distribution={"type": "normal", "mean": 3, "std": 2})
    ulps = x.imag / np.spacing(abs(x.real))
    assert abs(ulps).max() <= 0.5
    assert ulps.var() == pytest.approx(1 / 12, rel=0.03)
    assert (x.real.mean(), x.real.std()) == pytest.approx((3, 2), rel=0.02)


def test_drawn_integers_are_declared():
    result = loaded([IDS, MASK], shape=[5])
    arrays = result.samples.read(0, 256)
    assert set(arrays["ids"].flat) == set(range(10))
    assert set(arrays["mask"].flat) == {1}
    assert "'ids' were drawn as random indices below 10" in in_words(result.assumptions[0])


@pytest.mark.parametrize(
    "array",
    [
        TABLE,
        np.asfortranarray(TABLE),
        TABLE[:, None],
        *map(TABLE.astype, [">f4", "f2", "u1", ">i8"]),
    ],
)
@pytest.mark.parametrize("writer", [np.save, np.savez, np.savez_compressed])
def test_layouts_and_types(tmp_path, array, writer):
    path = tmp_path / ("x.npy" if writer is np.save else "x.NPZ")
    path.write_bytes(saved(writer, array))
    part = loaded(data=path).samples.read(1, 3)["x"]
    assert np.array_equal(part, TABLE[1:3])
    assert part.dtype.isnative and part.dtype != np.float16


def test_named_inputs(tmp_path):
    arrays = {"x": TABLE.astype(ml_dtypes.bfloat16), "ids": np.ones((4, 7), int), "y": np.ones(9)}
    save_file(arrays | {"mask": np.ones((4, 7), bool)}, path := tmp_path / "x.safetensors")
    assert loaded([X, IDS, MASK], data=path).shapes == {"x": (3,), "ids": (7,), "mask": (7,)}
    assert np.array_equal(read([X, IDS], data=path, samples=2), TABLE[:2])


def test_labels_beside_the_inputs_are_left_alone(tmp_path):
    np.savez(tmp_path / "set.npz", X=TABLE, y=np.array([None, "a", 1, 2]))
    assert np.array_equal(read([InputSpec("input", (3,))], data=tmp_path / "set.npz"), TABLE)


def test_one_sample_needs_no_batch_axis():
    assert read(data=TABLE[0]).shape == (1, 3)
    assert read([InputSpec("x", (1,))], data=TABLE[0]).shape == (3, 1)


@pytest.mark.parametrize(
    ("specs", "data", "message"),
    [
        ([X], TABLE.T, "the shape is [3, 4], but the model takes [samples, 3]"),
        ([InputSpec("x", (3, 2, 2))], np.ones((5, 2, 2, 3)), "[samples, 3, 2, 2]"),
        ([X], TABLE[:0], "no samples"),
        ([X], np.where(TABLE == 7, np.nan, TABLE), "sample 2 has NaN at [1]"),
        ([X], np.where(TABLE == 11, -np.inf, TABLE), "sample 3 has -inf at [2]"),
        ([X], TABLE.astype(complex), "not complex128"),
        ([X], TABLE.astype(str), "real numbers"),
        ([IDS], TABLE.astype(int), "sample 3 has 10 at [1], but 'ids' takes indices from 0 to 9"),
        ([IDS], -TABLE, "sample 0 has -1.0"),
        ([IDS], TABLE / 2, "sample 0 has 0.5 at [1], but 'ids' takes whole numbers"),
        ([X, IDS], TABLE, "the model has the inputs 'x', 'ids'"),
        ([X, IDS], {"x": TABLE, "id": TABLE}, "(did you mean 'id'?)"),
        ([X, IDS], {"x": TABLE, "ids": TABLE[:2]}, "'x' has 4, 'ids' has 2"),
        ([X], {"train": TABLE, "test": TABLE}, "no array is named 'x'; it has 'train', 'test'"),
    ],
)
def test_data_that_does_not_fit(specs, data, message):
    with pytest.raises(UserError) as caught:
        loaded(specs, data=data)
    assert message in str(caught.value)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("x.npy", saved(np.save, TABLE)[:-1], "truncated"),
        ("x.npy", saved(np.save, TABLE)[:30], "truncated"),
        ("x.npy", b"", "truncated"),
        ("x.npy", saved(np.save, TABLE) * 2, "just one array"),
        ("x.npy", LYING, "promises"),
        ("x.npy", saved(np.save, TABLE.astype(object)), "pickle"),
        ("x.npz", saved(np.savez, TABLE.astype(object)), "pickle"),
        ("x.npy", saved(np.save, TABLE.astype(ml_dtypes.bfloat16)), "use float32 or .safetensors"),
        ("x.npz", saved(np.savez, TABLE)[:-30], "truncated"),
        ("x.safetensors", save({"x": TABLE})[:-1], "truncated"),
        ("x.xlsx", b"", "must end in"),
        ("missing/x.npy", None, "no such file"),
    ],
    ids=range(12),
)  # fmt: skip
def test_damaged_files(tmp_path, name, content, message):
    if content is not None:
        (tmp_path / name).write_bytes(content)
    with pytest.raises(UserError, match=message) as caught:
        loaded(data=tmp_path / name)
    assert name in caught.value.place


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak memory from /proc")
@pytest.mark.parametrize("name", ["x.npy", "x.npz"])
def test_a_large_file_is_streamed(tmp_path, name):
    code = """
import sys
from pathlib import Path
from nnprec.config.input import InputConfig
from nnprec.data.inputs import InputSpec, load_samples
samples = load_samples([InputSpec("x", (64,))], InputConfig(data=sys.argv[1]), 0).samples
for start in range(0, samples.count, 4096):
    samples.read(start, start + 4096)
print(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0])
"""

    def peak_kilobytes(count):
        writer = np.save if name == "x.npy" else np.savez
        writer(path := tmp_path / name, np.zeros((count, 64), np.float32))
        return int(subprocess.check_output([sys.executable, "-c", code, path]))

    assert peak_kilobytes(1_000_000) < peak_kilobytes(10_000) + 30_000  # the file has 250,000


@pytest.mark.parametrize("source", ["drawn", "array", "file", "stored", "first half"])
def test_a_part_pickles_with_only_its_rows(tmp_path, source):
    table = np.random.default_rng(0).normal(size=(1000, 3))
    np.savez(path := tmp_path / "x.npz", x=table)
    data = {"drawn": None, "array": table}.get(source, path)
    samples = loaded(data=data, samples=900).samples
    if source == "stored":
        samples = StoredSamples({"x": table[:900]})
    if source == "first half":
        samples = calibration_samples(Model("", None, samples))
    expected = read(samples=900) if source == "drawn" else table[: samples.count]
    start = samples.count - 20
    sent = pickle.dumps(samples.part(start, start + 25))
    path.unlink()
    part = pickle.loads(sent)
    assert len(sent) < 1500
    assert part.count == samples.count
    assert np.array_equal(part.read(start + 5, start + 25)["x"], expected[start + 5 :])
    inner = part.part(start + 2, start + 4)
    assert np.array_equal(inner.read(start + 3, start + 4)["x"], expected[start + 3, None])
    for outside in [(start + 1, start + 4), (start + 2, start + 5)] * (source != "drawn"):
        with pytest.raises(IndexError):
            inner.read(*outside)


def test_the_same_values_have_the_same_fingerprint(tmp_path):
    np.savetxt(tmp_path / "a.csv", TABLE, delimiter=";")
    np.save(tmp_path / "b.npy", np.asfortranarray(TABLE.astype(">f2")))
    save_file({"x": TABLE.astype(ml_dtypes.bfloat16)}, tmp_path / "c.safetensors")
    forms = [*tmp_path.iterdir(), TABLE.astype("u1"), np.where(TABLE, TABLE, -0.0), TABLE[:, None]]
    found = {loaded(data=data).fingerprint for data in forms}
    found.add(loaded(data=np.vstack([TABLE, TABLE]), samples=4).fingerprint)
    found.add(loaded([InputSpec("renamed", (3,))], data=TABLE, calibration=-TABLE).fingerprint)
    assert found == {loaded(data=TABLE).fingerprint}


def test_other_values_have_another_fingerprint():
    long = np.zeros((400_000, 3))  # several pieces
    first, last = long.copy(), long.copy()
    first[0, 0] = last[-1, -1] = 5e-324
    tables = [TABLE, TABLE[:3], TABLE[:, ::-1], -TABLE, np.nextafter(TABLE, 99), long, first, last]
    found = [loaded(data=data).fingerprint for data in tables]
    found.append(loaded([InputSpec("x", (4,))], data=TABLE.reshape(3, 4)).fingerprint)
    for a, b in [(TABLE, -TABLE), (-TABLE, TABLE)]:
        found.append(loaded([X, InputSpec("y", (3,))], data={"x": a, "y": b}).fingerprint)
    assert len(set(found)) == len(found)


def test_drawn_samples_are_fingerprinted_without_drawing_them(monkeypatch):
    monkeypatch.delattr("nnprec.data.draws.generator")
    spelt_out = loaded(samples=256, distribution={"type": "normal", "std": 1})
    assert spelt_out.fingerprint == loaded().fingerprint
    others = [
        loaded(),
        loaded(seed=1),
        loaded(samples=10**8),
        loaded(distribution="uniform"),
        loaded(distribution={"type": "normal", "mean": 1e-9}),
        loaded([InputSpec("x", (4,))]),
        loaded([InputSpec("x", (3,), integer=True, limit=5)]),
    ]
    assert len({each.fingerprint for each in others}) == len(others)


@pytest.mark.parametrize("data", [None, TABLE])
def test_calibration_is_read_whole(tmp_path, data):
    (path := tmp_path / "c.csv").write_text("id,a,b,c\n7,1,2,3\n8,4,5,6\n9,7,8,9\n")
    result = loaded(data=data, samples=2, calibration=path, exclude_columns="id")
    assert (result.samples.count, result.calibration.count) == (2, 3)
    assert result.calibration.read(1, 9)["x"].tolist() == [[4, 5, 6], [7, 8, 9]]
    assert loaded(data=data).calibration is None


@pytest.mark.parametrize(
    ("calibration", "message"),
    [(TABLE.T, "the model takes [samples, 3]"), (TABLE + np.inf, "sample 0 has inf")],
)
def test_calibration_is_checked_as_data_is(calibration, message):
    with pytest.raises(UserError) as caught:
        loaded([InputSpec("x", None)], data=TABLE, calibration=calibration)
    assert message in str(caught.value)
    assert caught.value.place == "the calibration data"


@pytest.mark.parametrize("name", ["float64", "float16", "bfloat16", "float8_e4m3fn"])
def test_tensors_stand_for_arrays(name):
    torch = pytest.importorskip("torch")
    tensor = torch.tensor(TABLE.T, requires_grad=True).to(getattr(torch, name)).T
    assert np.array_equal(read(data=tensor), TABLE)
    assert np.array_equal(loaded(calibration={"x": tensor}).calibration.read(0, 4)["x"], TABLE)
    assert as_array(tensor).dtype.name == name
    for unreadable in (torch.eye(3).to_sparse(), torch.empty(3, device="meta")):
        with pytest.raises(UserError, match="not an array"):
            loaded(data=unreadable)
