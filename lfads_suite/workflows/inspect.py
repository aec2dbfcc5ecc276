"""`lfads-suite inspect`: what a recording holds, and what looks wrong in it."""

import textwrap
from pathlib import Path

import numpy as np

from lfads_suite.config import Config
from lfads_suite.data.checks import inspect_recording
from lfads_suite.data.readers import describe_contents
from lfads_suite.data.sources import expand_paths
from lfads_suite.data.statistics import SampleStatistics
from lfads_suite.errors import UserError
from lfads_suite.files import check_path_absent
from lfads_suite.workflows.loading import load_data

SHADES = " .:+*#"
TEXT_ROWS, TEXT_COLUMNS = 16, 76
WIDTH = 100


def run(config: Config) -> None:
    page = Path(config["output"]).expanduser() if config["output"] else None
    if page:
        if page.suffix.lower() != ".html":
            raise UserError(f"output={page} must be an .html file.")
        check_path_absent(page)
    if config["data"]["source"] == "file":
        # Before reading, which may need settings that only the contents can suggest.
        for path in expand_paths(config["data"]["path"]):
            if contents := describe_contents(path):
                print(f"{path} holds:\n{textwrap.indent(contents, '  ')}", flush=True)
    try:
        recordings = load_data(config["data"])
    except UserError as error:  # without the listing, which is above
        raise UserError(str(error).partition(" The file holds: ")[0]) from None

    sections = []
    for recording in recordings:
        statistics, findings = inspect_recording(recording)
        facts = _collect_facts(statistics)
        print(f"\nSession {recording.session}")
        print(*(f"  {name:<13}{value}" for name, value in facts.items()), sep="\n")
        print(f"\n{_draw_text_raster(statistics)}\n")
        print("Findings:" if findings else "Nothing looks wrong.")
        for finding in findings:
            print(textwrap.fill(str(finding), WIDTH, initial_indent="  - ", subsequent_indent="    "))
        if page:
            from lfads_suite.report.inspection import make_inspection_sections

            sections += make_inspection_sections(statistics, facts, findings)
    if page:
        from lfads_suite.report.page import write_page

        write_page(page, "Inspection", sections)
        print(f"\nWrote {page}.")


def _collect_facts(statistics: SampleStatistics) -> dict[str, str]:
    recording = statistics.recording
    layout = "time" if recording.continuous else "trial, time"
    facts = {name: str(list(values.shape)) for name, values in recording.series().items()}
    facts["neural"] += f" as [{layout}, channel]"
    n_bins = recording.n_bins if recording.continuous else recording.lengths.sum()
    facts["bins"] = f"{recording.bin_s:g} s each, {n_bins * recording.bin_s:.6g} s in all"
    if not recording.continuous:
        facts["trial length"] = " to ".join(
            map(str, np.unique([recording.lengths.min(), recording.lengths.max()]))
        )
        facts["trial length"] += (
            f" bins, {recording.forward_bins} forward" if recording.forward_bins else " bins"
        )
    if recording.split is not None:
        names, counts = np.unique(recording.split, return_counts=True)
        facts["split"] = ", ".join(f"{count} {name}" for name, count in zip(names, counts, strict=True))
    if recording.condition is not None:
        facts["conditions"] = str(len(np.unique(recording.condition)))
    if recording.heldout.any():
        facts["held out"] = f"{recording.heldout.sum()} channels"
    if np.isfinite(statistics.means).any():
        name, per, unit = ("rates", recording.bin_s, " Hz") if statistics.are_counts else ("means", 1, "")
        low, median, high = np.nanquantile(statistics.means, [0, 0.5, 1]) / per
        facts[name] = f"{low:.3g} to {high:.3g}{unit}, median {median:.3g}"
    facts["values"] = "whole counts" if statistics.are_counts else "not whole counts"
    facts["values"] += f" times {statistics.count_unit:.6g}" if statistics.count_unit != 1 else ""
    facts["values"] += f", {1 - statistics.counts.sum() / statistics.n_entries:.1%} missing"
    if not statistics.is_complete:
        facts["checked"] = (
            f"an evenly spread {statistics.n_entries / (n_bins * recording.n_channels):.1%} of it"
        )
    return facts


def _draw_text_raster(statistics: SampleStatistics) -> str:
    values, channels = statistics.make_raster(TEXT_COLUMNS, TEXT_ROWS)
    shades = np.ceil(np.nan_to_num(values) * (len(SHADES) - 1)).astype(int)
    characters = np.where(np.isnan(values), "?", np.array(list(SHADES))[shades])
    ids = statistics.recording.channel_id[channels]
    rows = [f"  {str(name)[:11]:>11} |{''.join(row)}|" for name, row in zip(ids, characters.T, strict=True)]
    return "\n".join([f"Raster of the first {len(values)} bins (? is missing):", *rows])
