"""A two-layer tanh network and its optimisers in plain NumPy. It shares no code with nnprec."""

import numpy as np


def dense(name, units, **keys):
    return {"type": "dense", "name": name, "units": units, **keys}


def sgd(learning_rate, momentum=0):
    return {"type": "sgd", "learning_rate": learning_rate, "momentum": momentum}


def codes(run, severity=None):
    return [f.code for f in run.findings if severity in (None, f.severity)]


def small_problem(loss="mse", samples=20):
    """Layers, inputs, targets and first weights."""
    random = np.random.default_rng(1)
    x = random.normal(size=(samples, 4))
    y = np.sin(x[:, :3] + x[:, 1:]) if loss == "mse" else x[:, :3].argmax(1)
    shapes = {"a.weight": (6, 4), "a.bias": 6, "b.weight": (3, 6), "b.bias": 3}
    weights = {name: random.normal(0, 0.5, shape) for name, shape in shapes.items()}
    return [dense("a", 6, activation="tanh"), dense("b", 3)], x, y, weights


def loss_and_gradient(w, x, y):
    hidden = np.tanh(x @ w["a.weight"].T + w["a.bias"])
    out = hidden @ w["b.weight"].T + w["b.bias"]
    if y.ndim == 2:
        loss, outer = np.mean((out - y) ** 2), 2 * (out - y) / out.size
    else:
        p, hot = np.exp(out) / np.exp(out).sum(1, keepdims=True), np.eye(3)[y]
        loss, outer = -np.log(p[hot == 1]).mean(), (p - hot) / len(y)
    inner = outer @ w["b.weight"] * (1 - hidden**2)
    parts = (inner.T @ x, inner.sum(0), outer.T @ hidden, outer.sum(0))
    return loss, dict(zip(("a.weight", "a.bias", "b.weight", "b.bias"), parts, strict=True))


def losses(w, x, y, optimizer, epochs, batch_size):
    """Before each epoch, and after the last."""
    w, found, t = dict(w), [], 0
    m, v = dict.fromkeys(w, 0.0), dict.fromkeys(w, 0.0)
    rate = optimizer["learning_rate"]
    for _ in range(epochs):
        found.append(loss_and_gradient(w, x, y)[0])
        for i in range(0, len(x), batch_size):
            t += 1
            gradient = loss_and_gradient(w, x[i : i + batch_size], y[i : i + batch_size])[1]
            for k, g in gradient.items():
                if optimizer["type"] == "sgd":
                    m[k] = optimizer["momentum"] * m[k] + g
                    w[k] = w[k] - rate * m[k]
                else:
                    m[k], v[k] = 0.9 * m[k] + 0.1 * g, 0.999 * v[k] + 0.001 * g**2
                    size = np.sqrt(v[k] / (1 - 0.999**t)) + 1e-8
                    w[k] = w[k] - rate * m[k] / (1 - 0.9**t) / size
    return [*found, loss_and_gradient(w, x, y)[0]]
