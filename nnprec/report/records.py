"""A run's rows in a spreadsheet: one for each layer."""

from collections.abc import Mapping, Sequence

from nnprec.report.findings import codes
from nnprec.report.grouping import grouped
from nnprec.report.spreadsheet import Record
from nnprec.results import LayerResult, OutputResult, Run

_FIGURES = (  # the columns that follow the digits and their interval
    "digits_stderr worst_sample_digits lost_digits added_lost_digits predicted_digits noise_gain "
    "error_share nonfinite_samples"
)


def layer_records(run: Run, failures: Mapping[str, Sequence[str]]) -> list[Record]:
    outputs = {output.name: output for output in run.outputs}
    findings = grouped(run.findings, lambda finding: finding.layer)
    return [
        {
            "dtype": run.dtype,
            **_figures(layer),
            "output": outputs[layer.name].tensor if layer.name in outputs else None,
            "agreement": outputs[layer.name].agreement if layer.name in outputs else None,
            "findings": codes(findings.get(layer.name, ())),
            "failures": " ".join(failures.get(layer.name, ())),
            "label": run.label,
            "bytes": run.bytes,
            "max_abs_error": layer.max_abs_error,
            "rms_error": layer.rms_error,
            "measured_noise_gain": layer.measured_noise_gain,
            "weight_bytes": run.weight_bytes,
            **_vector_figures(outputs.get(layer.name)),
            "mean_error": layer.mean_error,
        }
        for layer in run.layers
    ]


def _vector_figures(output: OutputResult | None) -> Record:
    low, high = (output and output.kl_divergence_interval) or (None, None)
    names = ("perplexity", "reference_perplexity", "perplexity_ratio", "cosine", "health")
    return {
        "kl_divergence": output.kl_divergence if output else None,
        "kl_divergence_low": low,
        "kl_divergence_high": high,
        **{name: getattr(output, name, None) for name in names},
    }


def _figures(layer: LayerResult) -> Record:
    low, high = layer.digits_interval or (None, None)
    return {
        "layer": layer.name,
        "type": layer.type,
        "module": layer.module,
        "storage": layer.storage,
        "digits": layer.digits,
        "digits_low": low,
        "digits_high": high,
        **{name: getattr(layer, name) for name in _FIGURES.split()},
    }
