"""The training report's sections on single trials, each with one of the public figures."""

from collections.abc import Callable, Iterator

from matplotlib.figure import Figure

from lfads_suite import figures
from lfads_suite.data.recording import Recording
from lfads_suite.errors import UserError
from lfads_suite.figures.latents import describe_collapsed_inputs, measure_input_usage
from lfads_suite.figures.selection import MAX_CONDITIONS
from lfads_suite.inference.results import Inference
from lfads_suite.report.page import Section

MAX_BINS = 500  # bounds the size of the page and its rendering time
EXAMPLE_COUNT = 2  # of single trials, and of inferred inputs


def iterate_trial_sections(recording: Recording, output: Inference) -> Iterator[Section]:
    """`recording` is a sample of the run's trials or windows, and `output` holds the model's outputs for them."""
    start_s, note = recording.alignment_offset_s or 0.0, ""
    time_range_s = None
    if recording.lengths.max() > MAX_BINS:
        time_range_s, note = (
            (start_s, start_s + MAX_BINS * recording.bin_s),
            f" Trials are cut at {MAX_BINS} bins.",
        )
    has_conditions = recording.condition is not None
    if has_conditions and len(set(recording.condition.tolist())) > MAX_CONDITIONS:
        note += f" The {MAX_CONDITIONS} commonest conditions are shown."

    def make_section(heading: str, plot: Callable[..., Figure], text: str, **arguments: object) -> Section:
        try:
            return Section(
                heading, text + note, [plot(recording, output, time_range_s=time_range_s, **arguments)]
            )
        except UserError as error:
            return Section(heading, f"Not drawn. {error}")

    text = "The recorded activity, above the rates that the model infers from it. Green-grey marks missing values."
    yield make_section("Activity and inferred rates", figures.plot_rates, text, trial_count=EXAMPLE_COUNT)
    if has_conditions or recording.alignment_offset_s is not None:
        text = "The channels that the task modulates most. The mean inferred rates should follow the recorded ones."
        yield make_section("PSTHs and inferred rates", figures.plot_psths, text)
    if output.factors.size:
        text = f"The leading principal components of the {output.factors.shape[-1]} factors. " + (
            "Thin lines are single trials, and thick ones the mean of each condition."
            if has_conditions
            else "Each line is one trial, coloured by its mean position."
        )
        trial_count = 48 if has_conditions else 16  # unrelated trials obscure each other
        yield make_section("Factor trajectories", figures.plot_trajectories, text, trial_count=trial_count)
    if "inferred_inputs" in output.extras:
        usage = measure_input_usage(output)
        if len(active := usage.find_active()):
            text = (
                f"Inputs in use: {len(active)} of {len(usage.kl)}. They are what the "
                "model adds to its own dynamics, and need not be inputs to the recorded area."
            )
            yield make_section(
                "Inferred inputs", figures.plot_inferred_inputs, text, dimensions=active[:EXAMPLE_COUNT]
            )
        else:
            text = (
                " That is expected if each trial follows from its initial condition. If trials contain unpredictable "
                "events, lower model.kl_input_weight."
            )
            yield Section("Inferred inputs", describe_collapsed_inputs(usage) + text)
    if output.behavior is not None and recording.behavior is not None:
        text = "Left: a few trials. Right: single bins, with the R² of the report's sample of trials."
        yield make_section("Decoded behaviour", figures.plot_behavior, text)
