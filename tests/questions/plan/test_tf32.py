"""On a GPU with tf32, float32 convolutions keep under four digits until it is turned off."""

import pytest

import nnprec

torch = pytest.importorskip("torch")
nn = torch.nn

FLAG = "torch.backends.cudnn.allow_tf32 = False"


@pytest.fixture(scope="module")
def options():
    torch.manual_seed(0)
    layers = nn.Conv2d(4, 8, 3), nn.Tanh(), nn.Conv2d(8, 8, 3), nn.Flatten(), nn.Linear(32, 4)
    return {"model": nn.Sequential(*layers).eval(), "data": torch.randn(16, 4, 6, 6)}


def test_a_budget_beyond_tf32_gets_a_plan_that_turns_it_off(options, tmp_path):
    on_gpu, path = {**options, "device": "h100", "min_digits": 5}, tmp_path / "plan.yaml"
    assert not nnprec.check(dtype="float32", **on_gpu).passed
    report = nnprec.plan(out=path, **on_gpu)
    assert report.plan.without_tf32 == ["0", "2"]
    assert FLAG in " ".join(str(report).split()) and FLAG in path.read_text()
    assert nnprec.check(precision=path, **on_gpu).passed
    # A CPU has no tf32, so PyTorch's own float32 shows what the plan should keep.
    module, x = options["model"], options["data"]
    doubled = {name: value.double() for name, value in module.state_dict().items()}
    with torch.no_grad():
        exact = torch.func.functional_call(module, doubled, x.double())
        digits = -((module(x) - exact).norm() / exact.norm()).log10()
    assert report.runs[0].output.digits == pytest.approx(float(digits), abs=0.3)


def test_tf32_stays_on_where_the_budget_allows_it(options):
    kept = nnprec.analyze(dtype="float32", device="h100", **options).runs[0].output.digits
    report = nnprec.plan(device="h100", min_digits=kept - 0.15, **options)
    assert "float32" in report.plan.layers.values()
    assert not report.plan.without_tf32 and "allow_tf32" not in str(report)


def test_the_most_accurate_plan_turns_tf32_off_only_in_float32_layers(options):
    wide, narrow = (nnprec.plan(device="h100", max_bits=bits, **options) for bits in (32, 16))
    assert wide.plan.without_tf32 == ["0", "2"] and wide.runs[0].output.digits > 6
    assert not narrow.plan.without_tf32
