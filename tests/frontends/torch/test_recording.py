"""The quick tracer gives the graph that PyTorch's own tracers give, or leaves the model to them."""

import numpy as np
import pytest
import torch
from torch import nn

import nnprec
from nnprec.errors import UserError
from nnprec.frontends import torch as front_end
from nnprec.frontends.torch.tracing import recording, shapes, stand_in
from tests.frontends.torch.tiny_models import built

TRACED, SAMPLES = stand_in._traced, {"data": torch.linspace(-2, 2, 64).reshape(1, 8, 8)}


class _Loaded(BaseException):
    pass


def graph_of(module, quick, dtype="float16", **options):
    """As plain data, and whether the quick tracer made every trace."""
    traced_model, tracers = front_end.traced_model, set()

    def traced(*arguments, **chosen):
        if chosen["quick"] and not quick:
            raise recording.Unusual
        tracers.add(chosen["quick"])
        return TRACED(*arguments, **chosen)

    def stop(*arguments, **keywords):
        raise _Loaded(traced_model(*arguments, **keywords).graph)

    with pytest.MonkeyPatch.context() as patch, pytest.raises(_Loaded) as loaded:
        patch.setattr(stand_in, "_traced", traced)
        patch.setattr(front_end, "traced_model", stop)
        nnprec.analyze(module, dtype=dtype, **(SAMPLES | options))
    (graph,) = loaded.value.args
    layers = [(x.name, x.type, x.line, x.formats) for x in graph.layers]
    nodes = [(x.op, x.args, x.shape, x.layer, x.role) for x in graph.nodes]
    values = [np.asarray(x.value, float).tobytes() for x in graph.nodes if x.op == "constant"]
    return (layers, nodes, values), tracers == {True}


def assert_same(module, stays_quick=True, **options):
    ours, was_quick = graph_of(module, True, **options)
    assert ours == graph_of(module, False, **options)[0]
    assert was_quick == stays_quick


class Block(nn.Module):
    def __init__(self, index, calls):
        super().__init__()
        self.dense, self.index, self.calls, self.scale = nn.Linear(8, 8), index, calls, 2

    def forward(self, x):
        self.calls.append(self.index)
        y = self.dense(x) + (x > 0) * self.scale / len(self.calls)
        y = y.mT if self.index == 1 else y
        with torch.autocast("cpu", torch.bfloat16, enabled=self.index == 2):
            y = self.dense(y.contiguous())
        return y.to(x.dtype).reshape(-1, 64).view_as(x) + torch.tensor(float(self.index))


def look_alikes():
    calls = []
    blocks = [Block(i, calls) for i in range(6)]
    blocks[3].scale, blocks[4].dense.weight = 2.0, blocks[0].dense.weight
    blocks[5].register_forward_hook(lambda _, __, y: y.tanh())
    return nn.Sequential(*blocks)


@pytest.mark.parametrize("dtype", ["float16", "autocast-bfloat16"])
def test_blocks_that_only_look_equal(dtype):
    assert_same(look_alikes(), dtype=dtype)


def test_a_training_step():
    config = {"module": look_alikes(), "train": {"loss": "mse", "targets": SAMPLES}}
    assert_same(config, dtype="bfloat16", gradients=True)


def test_tokens_with_no_mask_take_one_trace_and_keep_their_layers_names():
    assert_same(built("LlamaForCausalLM"), data={"input_ids": torch.arange(8)[None]})


def written_through_a_view(x):
    """The second view's shape is a known one, and it must still share its tensor's storage."""
    y = x.exp()[:, 1:].sum() + x
    y[:, 1:].mul_(2)
    return y


def forgiving(x):
    try:
        factor = float(torch.tensor(3.0))
    except BaseException:
        factor = 1.0
    return x * factor


def test_a_module_with_two_paths_has_the_first_and_costs_no_other_its_name():
    shared = nn.Tanh()
    model = nn.Sequential(nn.Linear(8, 8), shared, nn.Sequential(nn.Linear(8, 8), shared))
    for quick in (True, False):
        (layers, *_), was_quick = graph_of(model, quick)
        assert [name for name, *_ in layers] == ["input", "0", "1/tanh", "2.0", "1/tanh_1"]
        assert was_quick == quick
    assert_same(nn.Sequential(*[Block(0, [])] * 2))


@pytest.mark.parametrize("function", [written_through_a_view, forgiving, torch.vmap(torch.sin)])
def test_what_needs_more_is_left_to_export(function):
    assert_same(function, stays_quick=False)


class InRegions(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(8, 8), nn.Tanh()

    def forward(self, x):
        with torch.autocast("cpu", enabled=False):
            x = self.first(x).exp()
            with torch.enable_grad():
                return self.second(x)


def test_steps_in_a_region_keep_their_modules_and_lines_through_a_second_trace():
    model = nn.Sequential(InRegions(), nn.Identity())
    model[1].forward = written_through_a_view
    (alone, *_), _ = graph_of(model[:1], quick=True)
    (traced_twice, *_), was_quick = graph_of(model, quick=True)
    assert [name for name, *_ in alone] == ["input", "0.first", "0", "0.second"]
    assert traced_twice[: len(alone)] == alone and not was_quick


class ThroughNumpy(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = torch.linspace(1, 2, 8)

    def forward(self, x):
        return x * torch.from_numpy(self.table.numpy() * 2).to(x.dtype)


@pytest.mark.parametrize("function", [ThroughNumpy(), lambda x: x + x.exp().data_ptr()])
def test_no_code_gets_the_memory_of_a_fake_tensor(function):
    with pytest.raises(UserError, match="cannot be traced"):
        graph_of(function, quick=True)


def test_equal_calls_have_their_shapes_worked_out_once(monkeypatch):
    calls, snapshot = [], recording.snapshot
    monkeypatch.setattr(shapes, "snapshot", lambda x: calls.append(x.shape) or snapshot(x))
    graph_of(nn.Sequential(*(nn.Linear(8, 8) for _ in range(20))), True, "float32")
    assert len(calls) == 1
