"""`train` on PyTorch models. `benchmarks/training/` has all the hazards, and a larger Llama."""

import json
from copy import deepcopy
from pathlib import Path

import pytest
from jsonschema import validate

import nnprec
from nnprec.config.train import OptimizerConfig
from nnprec.errors import UserError
from nnprec.questions.train.optimizers import decay_rate

torch = pytest.importorskip("torch")

from benchmarks.training.update_hazards import HAZARDS, Bigram, Setup, score  # noqa: E402

nn = torch.nn
TOKENS = Setup("float32", {}, batches=2).tokens
X = torch.randn(12, 6, generator=torch.Generator().manual_seed(0))


def mlp(*middle):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(6, 8), *middle, nn.Tanh(), nn.Linear(8, 3))


def errors(run):
    return [(x.code, x.layer) for x in run.findings if x.severity == "error"]


@pytest.mark.parametrize("title", [x for x, hazard in HAZARDS.items() if hazard.setup.batches < 4])
def test_a_hazard_is_named_and_its_remedy_works_in_pytorch(title):
    found = score(HAZARDS[title])
    assert found.is_met, found


def test_a_llamas_weights_stay_where_pytorchs_do_and_its_scales_are_safe():
    pytest.importorskip("transformers")
    from benchmarks.training.llama_updates import ends, llama, never_moved

    model = llama(layers=1, width=32)
    found = never_moved(model, "bfloat16", 5e-5, steps=5)
    assert found["model.norm"] == (1, 1)
    assert 0.1 < found["lm_head"][1] < 0.9
    assert max(abs(ours - real) for ours, real in found.values()) < 0.02
    tried = ends(model, "autocast-float16", steps=2)
    assert (tried.overflows[:2], tried.overflows[2] > 0) == ((0, 0), True)
    assert tried.lost_digits < 0.5


@pytest.mark.parametrize("optimizer", ["adamw", {"type": "sgd", "lr": 1e-4, "momentum": 0.9}])
def test_healthy_setups_have_no_findings(optimizer):
    module = mlp(nn.BatchNorm1d(8), nn.Dropout(0.1), nn.LayerNorm(8))
    train = ["ema=0.9999", "max_grad_norm=1", "loss_scale=dynamic", "accumulate_steps=64"]
    dtypes = "float32,autocast-bfloat16,autocast-float16"
    report = nnprec.train(
        module, data=X, targets=X[:, :3], optimizer=optimizer, dtype=dtypes, train=train
    )
    assert report.steps == 10
    assert [(run.outcome, run.findings) for run in report.runs] == [("learns", [])] * 3


def test_a_few_tiny_steps_are_too_short_and_no_failure(tmp_path):
    junit = tmp_path / "r.xml"
    report = nnprec.train(mlp(), data=X, targets=X[:, :3], learning_rate=1e-6, report=junit)
    assert (report.runs[0].outcome, report.runs[0].findings) == ("too_short", [])
    assert 'failures="0"' in junit.read_text()


def test_float32_too_loses_updates_that_are_small_enough():
    run = nnprec.train(mlp(), data=X, targets=X[:, :3], learning_rate=1e-10).runs[0]
    assert errors(run) == [("lost_updates", "0"), ("lost_updates", "2")]


def test_a_bias_that_moves_does_not_hide_a_weight_that_does_not():
    run = nnprec.train(mlp(nn.LayerNorm(8)), data=X, targets=X[:, :3], dtype="bfloat16").runs[0]
    assert ("lost_updates", "1") in errors(run)
    still = {x.name: x.never_moved for x in run.parameters}
    assert (still["1.weight"], still["1.bias"]) == (1, 0)


def test_a_weight_that_moves_only_while_adams_steps_are_long_gets_a_warning():
    run = nnprec.train(
        Bigram(centred=False), data=TOKENS, dtype="bfloat16", learning_rate=5e-3
    ).runs[0]
    [finding] = (x for x in run.findings if x.code == "lost_updates")
    assert (finding.severity, finding.layer, "moves now" in finding.message) == (
        "warning",
        "norm",
        True,
    )

    weight, draws = torch.ones(1000, dtype=torch.bfloat16), torch.Generator().manual_seed(0)
    adam, lost = torch.optim.Adam([weight], lr=5e-3), []
    for _ in range(100):
        before, weight.grad = weight.clone(), torch.randn(1000, generator=draws).bfloat16()
        adam.step()
        lost.append(float((weight == before).float().mean()))
    assert (lost[0], lost[-1] > 0.8) == (0, True)


def test_a_rule_that_widens_a_module_widens_its_updates():
    options = {"dtype": "bfloat16", "set": "layers.norm=float32"}
    assert not errors(nnprec.train(Bigram(centred=False), data=TOKENS, **options).runs[0])


class Squared(nn.Module):
    def forward(self, x):
        return (300 * x).square() / 9e4


def test_an_overflow_that_a_tanh_hides_is_found():
    options = {"dtype": "float16", "master_weights": "float32"}
    run = nnprec.train(mlp(Squared()), data=X, targets=X[:, :3], **options).runs[0]
    assert [(x.code, x.layer, x.cured) for x in run.findings] == [("overflow", "1", True)]


@pytest.mark.parametrize("scale", [1, "dynamic"])
def test_an_overflow_that_no_scale_mends_gets_a_cure_that_does(scale):
    options = {"dtype": "float16", "master_weights": "float32", "loss_scale": scale}
    run = nnprec.train(mlp(Squared(), nn.Linear(8, 8)), data=X, targets=X[:, :3], **options).runs[0]
    [finding] = run.findings
    assert (finding.code, finding.part, finding.layer) == ("overflow", "forward", "1")
    assert "test_modules.py" in finding.message
    assert (finding.options, finding.cured) == (("--set layers.1=float32",), True)
    assert run.loss_scale_range is None


class Root(nn.Module):
    def forward(self, x):
        return (x * (x > 0)).sqrt()


@pytest.mark.parametrize("scale", [1, "dynamic"])
def test_a_nan_gradient_under_a_healthy_loss_is_traced_to_its_module(scale):
    run = nnprec.train(mlp(Root()), data=X, targets=X[:, :3], loss_scale=scale).runs[0]
    assert run.losses[0] > 0
    assert (run.outcome in ("diverges", "does_not_learn"), errors(run)) == (
        True,
        [("invalid", "1")],
    )
    assert "backward pass of test_modules.py" in run.findings[0].message


class OwnSquare(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.last = nn.Linear(6, 8), nn.Linear(8, 3)

    def forward(self, x):
        return self.last((400 * self.first(x)).square() / 1e5)


def test_a_cure_that_only_moves_an_overflow_on_is_passed_over():
    options = {"dtype": "float16", "master_weights": "float32", "loss_scale": "dynamic"}
    torch.manual_seed(0)
    for module in (OwnSquare(), mlp(Squared(), nn.Linear(8, 8), Squared(), nn.Linear(8, 8))):
        [finding] = nnprec.train(module, data=X, targets=X[:, :3], **options).runs[0].findings
        assert (finding.options, finding.cured) == (("--dtype bfloat16",), True)


class Huge(nn.Module):
    def forward(self, x):
        return (1e25 * x).square() / 1e25 / 1e25


def test_float32_is_no_cure_for_an_overflow_of_its_own_range():
    run = nnprec.train(mlp(Huge(), nn.Linear(8, 8)), data=X, dtype="bfloat16").runs[0]
    assert [(x.layer, x.options, x.cured) for x in run.findings] == [
        ("1", ("--dtype float64",), True)
    ]


class TwoFaced(nn.Module):
    def forward(self, x):
        return 2 * x if torch.fx.experimental.proxy_tensor.get_proxy_mode() else x


def test_a_trace_that_is_not_the_module_is_refused():
    with pytest.raises(UserError, match="the traced graph is not the model"):
        nnprec.train(mlp(TwoFaced()), data=X, targets=X[:, :3])


class Masked(nn.Module):
    def forward(self, x):
        return x.masked_fill(x > 1, -1e9).softmax(-1)


def test_a_dtype_in_which_pytorch_raises_does_not_pass():
    with pytest.raises(RuntimeError):
        Masked()(X.half())
    options = {"dtype": "float16,float32", "master_weights": "float32"}
    report = nnprec.train(mlp(Masked()), data=X, targets=X[:, :3], **options)
    assert [*map(errors, report.runs)] == [[("cannot_run", "1")], []]
    assert report.to_text().startswith("float16 with float32 master weights cannot run")


def test_with_no_dtype_a_module_keeps_its_own_types():
    def run(module):
        return nnprec.train(module, data=X, targets=X[:, :3], learning_rate=1e-4).runs[0]

    module = mlp(nn.LayerNorm(8))
    assert run(module).dtype == "float32"
    narrow = run(module.bfloat16())
    assert (narrow.dtype, ("lost_updates", "1") in errors(narrow)) == ("declared", True)


class Adapted(nn.Module):
    def __init__(self):
        super().__init__()
        self.base = nn.Linear(6, 3).bfloat16().requires_grad_(False)
        self.down, self.up = nn.Linear(6, 2, bias=False), nn.Linear(2, 3, bias=False)
        nn.init.zeros_(self.up.weight)

    def forward(self, x):
        return self.base(x.to(self.base.weight.dtype)) + self.up(self.down(x))


def test_float32_adapters_on_a_bfloat16_base_are_healthy():
    torch.manual_seed(0)
    options = {"optimizer": "adamw", "learning_rate": 3e-4}
    run = nnprec.train(Adapted(), data=X, targets=X[:, :3], **options).runs[0]
    assert (run.dtype, run.outcome, run.findings) == ("declared", "learns", [])


def test_a_sum_of_repeated_batches_says_so_and_blames_nothing_else():
    options = {"dtype": "bfloat16", "master_weights": "float32"}
    report = nnprec.train(mlp(), data=X, train=["accumulate_steps=1024", "steps=1"], **options)
    assert "repeats one batch" in report.runs[0].findings[0].message
    assert "analyze --gradients" not in " ".join(report.to_text().split())


def test_gradients_that_vanish_in_fixed_point_are_held_against_its_step():
    options = {"dtype": "q7.8", "master_weights": "float32"}
    finding = nnprec.train(mlp(), data=X / 50, targets=X[:, :3], **options).runs[0].findings[0]
    assert (finding.code, "against q7.8's" in finding.message) == ("vanishing_gradient", True)


def test_weights_that_get_no_update_are_not_said_to_move():
    assert "No weight has moved" in nnprec.train(mlp(), data=X, learning_rate=0).to_text()


def test_too_high_a_rate_is_not_blamed_on_the_format():
    options = {"optimizer": "sgd", "learning_rate": 30, "train": "steps=40"}
    [finding] = nnprec.train(nn.Linear(6, 3), data=X, targets=X[:, :3], **options).runs[0].findings
    assert (finding.code, finding.options) == ("exploding_gradient", ("--learning-rate 3",))


def test_a_module_that_would_not_fit_is_refused(monkeypatch):
    monkeypatch.setenv("NNPREC_MEMORY", "0.01")
    with pytest.raises(UserError, match="GB of memory"):
        nnprec.train(nn.Linear(6, 50_000), data=X)


def test_an_optimisers_groups_are_read_and_nothing_is_changed():
    module = Bigram(centred=False)
    groups = [{"params": module.head.parameters()}, {"params": module.norm.parameters(), "lr": 0.1}]
    optimizer = torch.optim.AdamW(groups, lr=1e-6, weight_decay=0, betas=(0.8, 0.9))
    module(TOKENS).backward()
    optimizer.step()
    before = deepcopy((module.state_dict(), optimizer.state_dict(), module.head.weight.grad))
    report = nnprec.train(module, data=TOKENS, optimizer=optimizer, dtype="bfloat16")
    after = module.state_dict(), optimizer.state_dict(), module.head.weight.grad
    torch.testing.assert_close(after, before, rtol=0, atol=0)
    assert report.optimizer.startswith("adamw (learning_rate=1e-06, betas=[0.8, 0.9], eps=1e-08")
    assert [x.name for x in report.runs[0].layers] == ["norm", "head"]
    assert errors(report.runs[0]) == [("lost_updates", "head")]
    assert any("starts afresh" in line for line in report.assumptions)
    faster = nnprec.train(
        module, data=TOKENS, optimizer=optimizer, dtype="bfloat16", train="lr=0.01"
    )
    assert not errors(faster.runs[0])


def in_two_groups(module, first, last):
    groups = [{"params": module[0].parameters()}, {"params": module[2].parameters(), "lr": last}]
    return torch.optim.SGD(groups, lr=first)


@pytest.mark.parametrize("warms_up", [False, True])
def test_a_learning_rate_keeps_the_groups_in_proportion(warms_up):
    module = mlp().double()
    given, real = in_two_groups(module, 1, 10), in_two_groups(module, 0.01, 0.1)
    if warms_up:
        torch.optim.lr_scheduler.LambdaLR(given, lambda step: step / 100)
    x, y = X.double(), X[:, :3].double()
    report = nnprec.train(module, data=x, targets=y, optimizer=given, learning_rate=0.01)
    for _ in range(report.steps):
        real.zero_grad()
        nn.functional.mse_loss(module(x), y).backward()
        real.step()
    loss = nn.functional.mse_loss(module(x), y).item()
    assert report.reference.final_loss == pytest.approx(loss, rel=1e-6)


def test_a_lower_rate_cures_a_group_that_diverges():
    module = mlp()
    optimizer = in_two_groups(module, 0.01, 10)
    [finding] = nnprec.train(module, data=X, targets=X[:, :3], optimizer=optimizer).runs[0].findings
    assert (finding.options, finding.cured) == (("--learning-rate 0.001",), True)


def test_keys_win_over_an_optimisers_own_parameters_and_betas():
    module, train = mlp(), ["optimizer.parameters=2", "betas=0.9,0.95"]
    optimizer = torch.optim.Adam(module.parameters())
    report = nnprec.train(module, data=X, optimizer=optimizer, train=train)
    assert [x.name for x in report.runs[0].layers] == ["2"]
    assert "betas=[0.9, 0.95]" in report.optimizer


@pytest.mark.parametrize(
    ("kind", "keys"),
    [
        (torch.optim.Adam, {"type": "adam"}),
        (torch.optim.AdamW, {"type": "adamw", "weight_decay": 0.1}),
        (torch.optim.SGD, {"type": "sgd", "momentum": 0.9, "weight_decay": 0.01}),
    ],
)
def test_a_decay_shrinks_weights_at_the_rate_that_findings_give(kind, keys):
    keys = {"lr": 1e-3, "weight_decay": 1e-3, **keys}
    weight, draws = torch.ones(20_000, dtype=torch.float64), torch.Generator().manual_seed(0)
    optimizer = kind([weight], **{key: x for key, x in keys.items() if key != "type"})
    for _ in range(300):
        weight.grad = 0.01 * torch.randn(weight.shape, generator=draws).double()
        optimizer.step()
    rate = decay_rate(OptimizerConfig.model_validate(keys), gradient_rms=0.01)
    assert 1 - weight.mean().item() == pytest.approx(300 * rate, rel=0.1)


def warming_up(parameters):
    optimizer = torch.optim.Adam(parameters)
    torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: step / 100)
    return optimizer


@pytest.mark.parametrize(
    ("optimizer", "message"),
    [
        (torch.optim.RMSprop, "RMSprop is not an optimiser that nnprec follows"),
        (lambda x: torch.optim.Adam(x, amsgrad=True), "does not follow amsgrad=True"),
        (lambda x: torch.optim.SGD(x, momentum=0.9, dampening=0.1), "dampening=0.1"),
        (lambda x: torch.optim.SGD([{"params": x, "maximize": True}]), "maximize=True"),
        (lambda x: torch.optim.Adam(deepcopy([*x])), "4 parameters that the module does not"),
        (warming_up, "has the learning rate at 0"),
        (lambda _: {"type": "sgd", "nesterov": True}, "`nesterov` needs a `momentum`"),
        (lambda _: torch.optim.Adam, "expected a name, a mapping or a torch.optim optimiser"),
        (lambda _: {"type": "adam", "parameters": "nrom"}, "no parameter matches 'nrom'"),
    ],
)
def test_an_optimiser_that_is_not_followed_is_refused(optimizer, message):
    module = mlp()
    with pytest.raises(UserError, match=message):
        nnprec.train(module, data=X, optimizer=optimizer(module.parameters()))


@pytest.mark.parametrize("key", ["bootstrap=5", "gradient=snr"])
def test_keys_that_are_for_networks_are_refused(key):
    with pytest.raises(UserError, match="needs a YAML network"):
        nnprec.train(mlp(), data=X, train=key)


def test_a_deep_module_gets_tables_by_block_and_kind_and_every_report(tmp_path):
    torch.manual_seed(0)
    blocks = (nn.Sequential(nn.Linear(6, 6), nn.LayerNorm(6)) for _ in range(11))
    reports, stages = [tmp_path / f"r.{x}" for x in ("html", "md", "csv", "xml", "json")], set()
    report = nnprec.train(
        nn.Sequential(*blocks),
        data=X,
        dtype="bfloat16",
        train={"steps": 2},
        report=reports,
        progress=lambda stage, *_: stages.add(stage),
    )
    text = " ".join(report.to_text().split())
    assert all(x in text for x in ("by kind", "random projection", "In PyTorch:", "Tried for 2"))
    assert reports[0].read_text().count("data:image/svg+xml") == 6
    schema = Path(__file__).parents[3] / "docs/schemas/training.schema.json"
    validate(json.loads(reports[-1].read_text()), json.loads(schema.read_text()))
    assert {"training in bfloat16", "trying --master-weights float32"} <= stages


def test_findings_with_one_cure_give_its_trial_once():
    train = {"steps": 2, "optimizer": "adamw", "learning_rate": 1e-4}
    text = " ".join(nnprec.train(mlp(), data=X, dtype="bfloat16", train=train).to_text().split())
    assert text.count("Tried for 2 steps") == 1
    assert "As tried above, --master-weights float32 ends this too." in text
