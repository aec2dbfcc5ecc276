"""Analyses that join the training report when trials have conditions."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np
from matplotlib.figure import Figure

from lfads_suite.analysis import discriminability, jpca
from lfads_suite.data.recording import Recording
from lfads_suite.errors import UserError
from lfads_suite.report.page import Section

# These keep the page to about a second; the functions themselves take any size.
MAX_BINS = 200
MAX_CHANNELS = 256
SHUFFLES = 99


def make_dynamics_sections(recording: Recording, outputs: Mapping[str, np.ndarray]) -> list[Section]:
    # The significance tests take the order of the trials as their order in time.
    order = np.argsort(recording.start_s, kind="stable") if recording.on_one_clock else slice(None)
    recording, sections = recording.select(order), []
    for heading, name, make in (
        ("Rotations", "rates", _analyse_rotations),
        ("Discriminability", "factors", _analyse_separation),
    ):
        if name not in outputs:
            continue
        values = outputs[name][order, :MAX_BINS]
        values = values[..., :: -(-values.shape[-1] // MAX_CHANNELS)]
        try:
            text, figure = make(values[..., np.isfinite(values).any(axis=(0, 1))], recording)
        except UserError as error:
            sections.append(Section(heading, f"Not drawn. {error}"))
            continue
        if values.shape != outputs[name].shape:
            text += f" It uses the first {values.shape[1]} bins and {values.shape[2]} evenly spaced columns."
        sections.append(Section(heading, text, [figure]))
    return sections


def _analyse_rotations(rates: np.ndarray, recording: Recording) -> tuple[str, Figure]:
    result = jpca(rates, recording.bin_s, recording.condition, shuffles=SHUFFLES)
    text = (
        "jPCA of each condition's mean inferred rates; dots mark the start. Rotation explains "
        f"{result.r2:.0%} of the change from bin to bin, against {result.unconstrained_r2:.0%} for any "
        f"linear dynamics and {result.shuffled_r2.mean():.0%} when conditions are shuffled between "
        f"components (p = {result.p_value:.2g}"
        + ("; a model's dynamics can rotate noise too)." if result.p_value > 0.05 else ").")
    )
    return text, result.plot()


def _analyse_separation(factors: np.ndarray, recording: Recording) -> tuple[str, Figure]:
    result = discriminability(factors, recording.bin_s, recording.condition, shuffles=SHUFFLES)
    result = replace(result, time_s=result.time_s + (recording.alignment_offset_s or 0.0))
    origin = "" if recording.alignment_offset_s is None else " from the event"
    text = (
        "The distance between the conditions' mean factors, against the spread of single trials around them. "
        f"The ratio peaks at {round(result.peak_s, 9):.3g} s{origin} (p = {result.p_value:.2g}). "
        "A model that reads the whole trial, or is told the condition through its inputs, can "
        "separate conditions before the neurons do."
    )
    return text, result.plot()
