import base64
import io
from html.parser import HTMLParser

import matplotlib
import numpy as np
import pytest
from matplotlib.figure import Figure
from PIL import Image

from lfads_suite.data.recording import Recording
from lfads_suite.data.simulators.rotations import simulate_rotations
from lfads_suite.inference.results import Inference
from lfads_suite.report.curves import make_learning_section, make_score_section
from lfads_suite.report.dynamics import make_dynamics_sections
from lfads_suite.report.page import Section, write_page
from lfads_suite.report.training import write_training_report
from lfads_suite.report.trials import iterate_trial_sections

MARKUP = "<script>alert(1)</script> & <b>$x^$ {{ 7 * 7 }}"


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.links, self.text = [], [], {}
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.links += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        if data.strip():
            self.text.setdefault(self.tags[-1], []).append(data)

    @property
    def images(self):
        encoded = [link.split(",")[1] for link in self.links if link.startswith("data:image/png")]
        return [np.asarray(Image.open(io.BytesIO(base64.b64decode(text)))) for text in encoded]


def make_run(trials=6, bins=9, channels=5, factors=3, **fields):
    rng = np.random.default_rng(0)
    rates = rng.gamma(2.0, size=(trials, bins, channels))
    defaults = {
        "neural": rng.poisson(rates).astype(np.float32),
        "behavior": rng.normal(size=(trials, bins, 1)),
        "split": np.array(["train", "valid"] * trials)[:trials],
    }
    outputs = {
        "rates": rates,
        "factors": rng.normal(size=(trials, bins, factors)),
        "behavior": rng.normal(size=(trials, bins, 1)),
        "inferred_inputs": rng.normal(size=(trials, bins, 1)),
    }
    return Recording(bin_s=0.02, **defaults | fields), outputs


def test_text_stays_text_and_the_page_loads_nothing(tmp_path):
    figure = Figure(figsize=(3, 2))
    axes = figure.add_subplot(title=MARKUP, yscale="log")
    axes.bar([MARKUP], [5.0], label=MARKUP)
    axes.legend()
    settings = dict(matplotlib.rcParams.copy())
    write_page(tmp_path / "a.html", MARKUP, [Section(MARKUP, MARKUP, [figure], [{MARKUP: MARKUP}], MARKUP)])

    page = Page(tmp_path / "a.html")
    assert not {"script", "b"} & set(page.tags)
    assert all(page.text[tag] == [MARKUP] for tag in ("title", "h1", "h2", "p", "th", "td", "pre"))
    assert all(link.startswith(("data:", "#")) for link in page.links)
    assert page.images[0].std() > 0
    assert not any("mathdefault" in text.get_text() for text in axes.get_yticklabels(which="both"))
    assert dict(matplotlib.rcParams.copy()) == settings
    assert [path.name for path in tmp_path.iterdir()] == ["a.html"]


def test_scores_have_a_row_a_measure_and_a_column_a_split(tmp_path):
    scores = {"test/co_bps": 0.25, "valid/co_bps": 0.123456, "valid/new": np.nan, "test/elbo": -12345.6}
    write_page(tmp_path / "a.html", "", [make_score_section(scores, "")])
    page = Page(tmp_path / "a.html")
    assert page.text["th"] == ["measure", "valid", "test"]
    assert np.reshape(page.text["td"], (3, 3)).tolist() == [
        ["Co-smoothing bits per spike", "0.123", "0.250"],
        ["ELBO", "–", "-12,346"],
        ["new", "–", "–"],
    ]


def test_curves_skip_missing_values_and_mark_the_best_epoch():
    history = [
        {"epoch": 0, "valid/score": np.nan, "train/loss": 9.0, "valid/co_bps": np.nan},
        {"epoch": 1, "valid/score": 2.0},
        {"epoch": 2, "valid/score": 1.0, "train/loss": 3.0},
    ]
    section = make_learning_section(history)
    score, loss = section.figures[0].axes
    assert "epoch 1," in section.text
    assert score.lines[0].get_xydata().tolist() == [[1, 2], [2, 1]]
    assert loss.lines[0].get_xydata().tolist() == [[0, 9], [2, 3]]
    assert make_learning_section([]) is make_learning_section(history[-1:]) is None


def test_rounding_errors_do_not_fill_the_axis_of_a_constant_curve():
    history = [{"epoch": epoch, "train/kl_ic": 12.0, "valid/kl_ic": 12.000001} for epoch in range(3)]
    assert make_learning_section(history).figures[0].axes[0].get_ylim() == (0, 24)


def test_hundreds_of_conditions_are_cut_to_the_commonest():
    condition = np.array([f"c{index}" for index in range(300)] + ["$x^$"] * 2)
    recording, outputs = make_run(trials=302, condition=condition)
    sections = {
        section.heading: section for section in iterate_trial_sections(recording, Inference.of(outputs))
    }
    section = sections["Factor trajectories"]
    names = [text.get_text() for text in section.figures[0].legends[0].get_texts()[1:]]
    assert len(names) == 8 and "$x^$" in names and "8 commonest conditions" in section.text


def test_a_collapsed_controller_is_described_and_not_drawn():
    recording, outputs = make_run()
    sections = iterate_trial_sections(recording, Inference.of(outputs, input_kl=[0.08]))
    (section,) = (section for section in sections if section.heading == "Inferred inputs")
    assert not section.figures and "0.08 nats a trial" in section.text


def test_conditions_bring_the_analyses_or_the_reason_why_not():
    recording = simulate_rotations(n_trials=32, n_bins=20)
    outputs = {"rates": recording.true_rates, "factors": recording.neural}
    rotations, separation = make_dynamics_sections(recording, outputs)
    assert rotations.figures[0].axes[0].get_title().startswith("2.")
    assert len(separation.figures) == 1
    recording.condition = np.zeros(32)
    assert all(
        "conditions" in part.text and not part.figures for part in make_dynamics_sections(recording, outputs)
    )


def test_trials_sorted_by_condition_are_tested_in_their_order_in_time():
    rng = np.random.default_rng(0)
    condition = np.repeat([0, 1], 30)
    factors = rng.normal(size=(60, 5, 3)) + 2 * condition[:, None, None]
    recording = Recording(factors, 0.02, condition=condition, start_s=rng.permutation(60))
    (section,) = make_dynamics_sections(recording, {"factors": factors})
    assert "(p = 0.01)" in section.text


def awkward_runs():
    yield make_run(trials=1, bins=1, channels=1, factors=1)
    neural = np.random.default_rng(1).normal(size=(6, 9, 5))
    neural[:, :, 0], neural[:, :, 1], neural[1, 4:] = 3.0, np.nan, np.nan
    recording, outputs = make_run(neural=neural, condition=np.array([MARKUP, "_a"] * 3))
    for values in outputs.values():
        values[1, 4:] = values[3] = np.nan
    yield recording, outputs


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("recording", "outputs"), [*awkward_runs()], ids=["smallest", "continuous with gaps"]
)
def test_awkward_runs_get_every_section(tmp_path, recording, outputs):
    history = [{"epoch": 0, "elapsed_s": 1.0, "train/loss": 1.0, "valid/loss": np.inf}] * 2
    path = tmp_path / "report.html"
    with matplotlib.rc_context({"text.usetex": True, "savefig.facecolor": "black"}):  # the caller's own style
        write_training_report(
            path,
            "run",
            history,
            {},
            recording,
            Inference.of(outputs),
            "seed: 0",
            [Section("Extra")],
            [("name", MARKUP, "hint")],
        )
    page = Page(path)
    assert len(page.images) == 5 + 2 * (recording.condition is not None)  # PSTHs, discriminability; no jPCA
    assert page.text["h2"][0] == "Diagnostics" and page.text["p"][0] == MARKUP
    assert all(image[0, 0].min() == image.max() for image in page.images)  # a white corner
    assert page.text["h2"][-2:] == ["Extra", "Configuration"]
    assert page.text["pre"] == ["seed: 0"]
