"""The page of `lfads-suite inspect`."""

import numpy as np
from matplotlib import colormaps

from lfads_suite.analysis.plotting import PALETTE, label, panels
from lfads_suite.data.checks import Finding
from lfads_suite.data.statistics import SampleStatistics
from lfads_suite.report.page import Section

RASTER_BINS, RASTER_CHANNELS = 600, 300


def make_inspection_sections(
    statistics: SampleStatistics, facts: dict[str, str], findings: list[Finding]
) -> list[Section]:
    recording = statistics.recording
    values, _ = statistics.make_raster(RASTER_BINS, RASTER_CHANNELS)
    raster, (axes,) = panels(1, 1, height=3.6)
    pixels = colormaps["Greys"].with_extremes(bad="#cfe3f0")(values.T, bytes=True)
    extent = (0, len(values) * recording.bin_s, recording.n_channels - 0.5, -0.5)
    axes.imshow(pixels, aspect="auto", interpolation="nearest", extent=extent)
    time = "time (s)" if recording.continuous else "time (s), trials end to end"
    label(axes, "The first bins, each channel on its own scale; blue is missing", time, "column")

    per, unit = (recording.bin_s, "rate (Hz)") if statistics.are_counts else (1, "mean")
    levels, (by_channel, over_time) = panels(2, 2)
    by_channel.plot(statistics.means / per, ".", color=PALETTE[0])
    label(by_channel, "Each channel", "column", unit)
    with np.errstate(invalid="ignore"):
        course = statistics.sums.sum(axis=1) / statistics.counts.sum(axis=1) / per
    position = (
        statistics.chunks * recording.bin_s
        if recording.continuous
        else np.linspace(0, recording.n_trials - 1, len(course))
    )
    over_time.plot(position, course, ".", markersize=3, color=PALETTE[0])
    label(
        over_time, "All channels through the session", "time (s)" if recording.continuous else "trial", unit
    )

    table = [{"finding": finding.message, "remedy": finding.hint} for finding in findings]
    summary = "\n".join(f"{name:<13}{value}" for name, value in facts.items())
    return [
        Section(f"Session {recording.session}", preformatted=summary),
        Section("Findings", "" if findings else "Nothing looks wrong.", table=table),
        Section("Activity", figures=[raster, levels]),
    ]
