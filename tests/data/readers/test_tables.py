"""Tables as people save them."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from support.reader_files import make_counts, write_arrays, write_text

from lfads_suite.data.readers import read
from lfads_suite.errors import UserError

COUNTS = make_counts(30, 3)
EVENTS = "event,time\ncue,0.1\nlick,0.2\ncue,0.3\n"


def format_rows(template):
    return "".join(
        template.format(*row, time=index / 10, ms=100 * index) + "\n" for index, row in enumerate(COUNTS)
    )


@pytest.mark.parametrize(
    "text",
    [
        EVENTS + "Total,0.6\n",
        EVENTS + "\nGrand total,3\nMean,0.2\n",
        EVENTS.replace("lick", "Subtotal,0.1\nlick"),
        EVENTS.replace("cue,0.3", "CUE ,0.3"),
        EVENTS.replace("lick", "event,time\nlick"),
        "time,event\n0.1,cue\n0.2,lick\n0.3,cue\nTotal,3\n",
        "event,time,note\n,s,\ncue,0.1,left;fast\nlick,0.2,a;b\ncue,0.3,c;d\n",
        "event,time\ncue,0.1,\nlick,0.2,\ncue,0.3,\n",
    ],
)
def test_event_tables(text):
    recording = read(write_arrays("a.npz", neural=COUNTS), bin_s=0.1, events=write_text("events.csv", text))
    assert recording.input_names.tolist() == ["cue", "lick"]
    assert_array_equal(np.argwhere(recording.inputs), [[1, 0], [2, 1], [3, 0]])


@pytest.mark.parametrize(
    "text",
    [
        "time,a,b,c,note\n" + format_rows("{time},{},{},{},rest"),
        "time,a,b,c\nms,spikes/bin,Hz,dF/F\n" + format_rows("{ms},{},{},{}"),
        "time,a,b,c\n(ms),,,\n" + format_rows("{ms},{},{},{}"),
        "time,a,b,c\ns,photons,photons,photons\n" + format_rows("{time},{},{},{}"),
        "frame,a,b,c\n" + format_rows("{ms},{},{},{}"),
        "a,b,c\nHz,Hz,Hz\n" + format_rows("{},{},{}"),
        "time,a,b,c\n" + format_rows("{time},{},{},{}") + "Total,40,50,60\n",
    ],
)
def test_binned_tables(text):
    recording = read(write_text("a.csv", text), bin_s=0.1)
    assert_array_equal(recording.neural, COUNTS)
    assert recording.channel_id.tolist() == ["a", "b", "c"]


def test_behavior_table_with_text_and_units():
    text = "time,x,state\nms,cm/s,\n" + format_rows("{ms},{time},run") + "3000,3.0,run\n"
    recording = read(write_arrays("a.npz", neural=COUNTS), bin_s=0.1, behavior=write_text("b.csv", text))
    assert recording.behavior_names.tolist() == ["x"]
    assert_allclose(recording.behavior[:, 0], 0.05 + np.arange(30) / 10, rtol=1e-6)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("#DIV/0!,1,2\n" + format_rows("{},{},{}"), "Line 1 has '#DIV/0!'"),
        ("a,b,c\n1x,1,2\n" + format_rows("{},{},{}"), "Line 2 has '1x'"),
        ("unit,time\na,soon\nb,0.1\na,0.2\n", "Line 2 has 'soon'"),
    ],
)
def test_a_bad_first_cell_is_not_a_header(text, message):
    with pytest.raises(UserError, match=message):
        read(write_text("a.csv", text), bin_s=0.1)


@pytest.mark.parametrize(
    "make_table", [pd.DataFrame, dict, lambda columns: pd.DataFrame(columns).to_records(index=False)]
)
def test_side_tables_may_be_in_memory(make_table):
    neural = np.random.default_rng(0).poisson(1.0, (100, 3))
    np.savez("a.npz", neural=neural, bin_s=0.1)
    time_s = np.arange(0, 10.05, 0.05)
    recording = read(
        "a.npz",
        trials=make_table({"start": [1.0, 5.0], "stop": [2.0, 6.0]}),
        behavior=make_table({"time": time_s, "x": time_s}),
        events=make_table({"event": ["cue", "cue"], "time": [1.25, 5.75]}),
    )
    assert_array_equal(recording.neural, [neural[10:20], neural[50:60]])
    assert_allclose(recording.behavior[..., 0], np.add.outer([1.05, 5.05], 0.1 * np.arange(10)), rtol=1e-6)
    assert np.argwhere(recording.inputs[..., 0]).tolist() == [[0, 2], [1, 7]]


def test_a_spike_table_without_times_names_the_column():
    with pytest.raises(UserError, match="Column 'time' is empty"):
        read(write_text("a.csv", "unit,time\n2,\n3,\n2,\n"), bin_s=0.1)
