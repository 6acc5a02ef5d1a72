"""Other frameworks' names mean what they mean there, or are refused."""

import numpy as np
import pytest

from tests.loading import load, output, refusal

X = np.random.default_rng(0).normal(size=(3, 4)) * 0.01
CENTRED = X - X.mean(1, keepdims=True)


@pytest.mark.parametrize(
    ("layer", "expected"),
    [
        ("LayerNormalization", CENTRED / np.sqrt(X.var(1, keepdims=True) + 1e-3)),
        ("{type: LayerNormalization, epsilon: 1}", CENTRED / np.sqrt(X.var(1, keepdims=True) + 1)),
        ("nn.LayerNorm", CENTRED / np.sqrt(X.var(1, keepdims=True) + 1e-5)),
        ("BatchNormalization", X / np.sqrt(1 + 1e-3)),
        ("BatchNorm1d", X / np.sqrt(1 + 1e-5)),
        ("{type: RMSNorm, eps: 1e-4}", X / np.sqrt((X**2).mean(1, keepdims=True) + 1e-4)),
        ("RMS-Norm", X / np.sqrt((X**2).mean(1, keepdims=True) + 1e-6)),
    ],
)
def test_a_name_brings_its_frameworks_defaults(tmp_path, layer, expected):
    job = load(tmp_path, f"layers: [{layer}]", data=X)
    assert output(job.model) == pytest.approx(expected, rel=1e-12)


@pytest.mark.parametrize(
    ("layer", "advice"),
    [
        ("{type: Conv2D, filters: 2, kernel_size: 3}", "write `channels`, with the channels on"),
        ("{type: AveragePooling, kernel: 2}", "write avg_pool, with the channels on"),
        ("{type: MaxPooling2D, pool_size: 2}", "write max_pool, with"),
        ("{type: MaxPool2D, pool_size: 2}", "write `kernel`, with"),
        ("GlobalAveragePooling", "write global_avg_pool, with"),
        ("GlobalMaxPooling1D", "write global_max_pool, with"),
        ("BatchNormalization", "write batch_norm and `eps: 1e-3`"),
        ("{type: AveragePool, kernel: 3, padding: 1}", "whose average counts the padding"),
        ("{type: MaxPool1d, kernel_size: 2}", "max_pool pools all axes but the first"),
        ("nn.RMSNorm", "give `eps`: 1.1920929e-7"),
        ("RMSNorm", "give `eps`: 1.1920929e-7"),
        ("{type: LayerNorm, use_bias: false}", "Flax's default"),
        ("{type: l2_normalize, epsilon: 1e-12}", "give its root as `eps`"),
        ("{type: cat, inputs: [input, input]}", "give its `axis`"),
        ("torch.nn.Softmax", "give its `axis`"),
    ],
)
def test_a_name_that_would_mislead_is_refused(tmp_path, layer, advice):
    message = refusal(tmp_path, f"input: [4, 4, 4]\nlayers:\n- {layer}")
    assert message.startswith("net.yaml:3: ")
    assert advice in message


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ("{type: nn.MaxPool2d, kernel_size: 2}", "{type: max_pool, kernel: 2}"),
        ("{type: AvgPool2d, kernel: 2, padding: 1}", "{type: avg_pool, kernel: 2, padding: 1}"),
        ("{type: Conv2d, out_channels: 2, kernel: 3}", "{type: conv2d, channels: 2, kernel: 3}"),
        ("{type: nn.Softmax, dim: 1}", "{type: softmax, axis: 1}"),
    ],
)  # fmt: skip
def test_pytorchs_names_are_ours(tmp_path, theirs, ours):
    one, other = (load(tmp_path, f"input: [4, 4, 4]\nlayers: [{x}]").model for x in (theirs, ours))
    assert np.array_equal(output(one), output(other))
