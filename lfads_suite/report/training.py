"""The HTML report of a training run."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import matplotlib.style
import numpy as np

from lfads_suite.data.recording import Recording
from lfads_suite.inference.results import Inference
from lfads_suite.report.curves import make_diagnostics_section, make_learning_section, make_score_section
from lfads_suite.report.dynamics import make_dynamics_sections
from lfads_suite.report.page import Section, write_page
from lfads_suite.report.trials import iterate_trial_sections
from lfads_suite.startup import disable_gc


# The caller's style, such as a dark one or text set by LaTeX, is for their own figures.
# Text without hinting is quicker to draw.
@matplotlib.style.context(["default", {"text.hinting": "no_hinting"}])
@disable_gc()
def write_training_report(
    path: str | Path,
    title: str,
    history: Sequence[Mapping[str, float]],
    scores: Mapping[str, float],
    recording: Recording,
    output: Inference,
    config_yaml: str,
    extra_sections: Sequence[Section] = (),
    diagnostics: Sequence[tuple[str, str, str]] = (),
    kept_epoch: int | None = None,
    verdict_section: Section | None = None,
    is_windowed: bool = False,
) -> None:
    """`history` holds the rows of metrics.csv and `recording` a sample of trials (or windows), in memory.

    `output` is for those trials. Each of `diagnostics` is a name, its evidence and its hint.
    """
    sections = [
        make_diagnostics_section(diagnostics),
        verdict_section,
        make_score_section(scores, _format_summary(history, recording, is_windowed)),
        make_learning_section(history, kept_epoch),
        *iterate_trial_sections(recording, output),
    ]
    if recording.condition is not None:
        outputs = {"rates": output.rates, "factors": output.factors}
        sections += make_dynamics_sections(recording, {name: v for name, v in outputs.items() if v.size})
    sections += [*extra_sections, Section("Configuration", preformatted=config_yaml)]
    write_page(path, title, [section for section in sections if section is not None])


def _format_summary(history: Sequence[Mapping[str, float]], recording: Recording, is_windowed: bool) -> str:
    trials, _, channels = recording.neural.shape
    text = f"Channels: {channels}, in bins of {1000 * recording.bin_s:.4g} ms. Epochs: {len(history)}"
    elapsed_s = history[-1].get("elapsed_s", np.nan) if history else np.nan
    if np.isfinite(elapsed_s):
        text += f", in {elapsed_s:,.0f} s"
    text += f". The figures use a sample of {trials} trial{'s' * (trials != 1)}."
    return (
        text + " The recording is continuous, so a trial is a window, named by its first bin." * is_windowed
    )
