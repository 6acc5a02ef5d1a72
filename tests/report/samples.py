"""Reports built by hand, so that the formats are tested apart from the analysis."""

from nnprec.precision.keys import resolve
from nnprec.report.analysis import Analysis
from nnprec.report.comparison import Comparison
from nnprec.report.verdict import Verdict
from nnprec.results import (
    FanInRule,
    Finding,
    LayerResult,
    Magnitudes,
    OutputResult,
    ReferenceCheck,
    Run,
    SourceShare,
    Trial,
    Violation,
)

AWKWARD_NAMES = [
    "[/x]",
    "<script>",
    "a|b",
    "=1+1",
    "a:100:b",
    "[bold]x",
    "`*_a_*`",
    "$\\frac{$",
    "@team &amp;",
    "it's",
    "层一",
]
CONTROL_NAMES = ["esc\x1b[2J", "two\nlines", "\tnul\x00", "flip\u202e", "half\ud800"]
VERIFIED = 14.5


def layer(name, digits=3.0, share=0.0, **fields):
    figures = {
        "name": name,
        "type": "dense",
        "storage": "float16",
        "digits": digits,
        "digits_interval": (max(digits - 0.02, 0), digits + 0.03),
        "digits_stderr": 0.01,
        "worst_sample_digits": max(digits - 0.4, 0),
        "lost_digits": max(3.68 - digits, 0),
        "added_lost_digits": 0.1,
        "predicted_digits": digits + 0.01,
        "noise_gain": 1.0,
        "error_share": share,
        "nonfinite_samples": 0,
        "magnitudes": Magnitudes(
            low=1e-3,
            median=0.5,
            high=40.0,
            format_smallest=6e-8,
            format_smallest_normal=6e-5,
            format_largest=65504.0,
        ),
    }
    return LayerResult(**figures | fields)


def finding(name, severity="error", code="overflow", settings=()):
    return Finding(
        code=code,
        severity=severity,
        layer=name,
        message=f"A square in {name} reaches 6e5, past 65504",
        remedy="Compute it in float32.",
        trial=Trial(settings=tuple(settings), digits=2.94) if settings else None,
    )


def run(layers, dtype="float16", findings=(), size=4128, agreement=1.0, source="accumulate"):
    output = OutputResult(**vars(layers[-1]), tensor=layers[-1].name, agreement=agreement)
    sources = [
        SourceShare(layer=each.name, source=source, share=each.error_share)
        for each in sorted(layers, key=lambda each: -each.error_share)
        if each.error_share
    ]
    return Run(
        dtype=dtype,
        label=dtype,
        precision=resolve({"dtype": dtype}).keys(),
        format_digits=3.68,
        bytes=size,
        layers=layers,
        output=output,
        outputs=[output],
        sources=sources,
        findings=list(findings),
    )


def analysis(*runs, **fields):
    shared = {
        "name": "net",
        "samples": 256,
        "assumptions": ["The weights are drawn."],
        "fan_in_rule": FanInRule(variance_gain=1000.0, lost_digits=3.0),
        "reference": ReferenceCheck(kind="float64", verified_digits=VERIFIED),
        "runs": list(runs),
    }
    return Analysis(**shared | fields)


def small(**fields):
    return run(
        [layer("input", 3.68, 0.09), layer("fc1", 3.3, 0.71), layer("out", 3.1, 0.2)], **fields
    )


def large(dtype="float16", broken=False):
    """Twelve blocks of ten modules of five nodes, one of which only moves data."""
    layers = [layer("input")]
    for index in range(600):
        block, part, node = index // 50, index // 5 % 10, index % 5
        layers.append(
            layer(
                f"node_{index}",
                3.6 - index / 600,
                0 if node == 3 else (0.04 if (block, part) == (7, 3) else 0.84 / 476),
                module=f"encoder.layer.{block}.attention.output.part{part}",
                moves_only=node == 3,
            )
        )
    findings = [finding(f"node_{i}", settings=["compute=float32"]) for i in range(10, 600, 50)]
    return run(layers, dtype, findings if broken else ())


def every_kind(name):
    """A report of each command, with this name everywhere that a user's text can be."""
    layers = [layer("input", share=0.1), layer(name, share=0.9)]
    broken = run(layers, findings=[finding(name, settings=[f"layers.{name}=float32"])])
    shared = vars(analysis(broken, run(layers, "float32"), name=name))
    violation = Violation(
        dtype="float16",
        layer=name,
        rule="min_digits",
        value=2.98,
        limit=4.0,
        blame=name,
        message=f"{name} keeps 2.98 digits",
    )
    budget = [f"min_digits 4 for {name}"]
    return [
        Analysis(**shared),
        Comparison(**shared, budget=budget, cheapest="float32", misses=[violation]),
        Verdict(**shared, budget=budget, passed=False, violations=[violation]),
    ]
