"""Channels are matched by id, and columns by name."""

from dataclasses import replace

import numpy as np
import pytest
from support.helpers import toy_recording

import lfads_suite as ls
from lfads_suite.data.matching import match_channels
from lfads_suite.data.module import RecordingDataModule


def make_channels(ids, heldout=()):
    """An integer stands for that many channels without ids."""
    count, ids = (ids, None) if isinstance(ids, int) else (len(ids), ids)
    return ls.Recording(np.zeros((2, count)), 0.02, channel_id=ids, heldout=np.isin(range(count), heldout))


@pytest.mark.parametrize(
    ("reference", "heldout", "new", "exact", "partial", "align"),
    [
        (3, (), 3, [0, 1, 2], [0, 1, 2], [0, 1, 2]),
        (3, (), [1, 2, 3], [0, 1, 2], [0, 1, 2], [0, 1, 2]),
        (3, (), [2, 0, 1], [2, 0, 1], [2, 0, 1], [2, 0, 1]),
        (3, (1,), 2, [0, 2], [0, 2], [0, 2]),
        ([7, 8, 9], (1,), ["9", "7"], [2, 0], [2, 0], [2, 0]),
        (3, (), [2, 0], None, [2, 0], [2, 0]),
        ([7, 8, 9], (), [9, 5, 7], None, [2, -1, 0], [2, -1, 0]),
        ([7, 8], (), [1, 2], None, [-1, -1], None),
        (["a", "b"], (), 3, None, [-1, -1, -1], [0, 1, -1]),
    ],
)
def test_match_channels(reference, heldout, new, exact, partial, align):
    reference, new = make_channels(reference, heldout), make_channels(new)
    for policy, expected in {"exact": exact, "partial": partial, "align": align}.items():
        if expected is None:
            with pytest.raises(ls.UserError, match="channels"):
                match_channels(reference, new, policy)
        else:
            assert match_channels(reference, new, policy).tolist() == expected


def make_named_recording(**fields):
    inputs = np.random.default_rng(1).normal(size=(24, 14, 2))
    return toy_recording(inputs=inputs, input_names=["go", "stop"], behavior_names=["vx", "vy"], **fields)


def reverse_columns(recording, **changes):
    series = {name: getattr(recording, name)[..., ::-1] for name in ("behavior", "inputs")}
    return replace(recording, **series, input_names=["stop", "go"], behavior_names=["vy", "vx"], **changes)


def test_sessions_are_put_in_one_column_order():
    first = make_named_recording()
    only_vy = replace(first, behavior=first.behavior[..., 1:], behavior_names=["vy"], session="c")
    data = RecordingDataModule([first, reverse_columns(first, session="b"), only_vy])
    batch = data.store.batch(np.array([0, 24, 48]))
    assert data.layout.behavior_names == ["vx", "vy"]
    np.testing.assert_array_equal(batch.inputs[1], first.inputs[0])
    np.testing.assert_array_equal(batch.behavior[1], first.behavior[0])
    np.testing.assert_array_equal(batch.behavior[2], first.behavior[0] * [np.nan, 1])
    with pytest.raises(ls.UserError, match="behavior_names=false"):
        RecordingDataModule([first, replace(first, behavior_names=["px", "py"], session="b")])


def test_new_data_is_put_in_the_column_order_of_the_model(caplog):
    recording = make_named_recording()
    layout = RecordingDataModule([recording]).layout
    later = RecordingDataModule([reverse_columns(recording)])
    later.match_columns(layout)
    assert later.layout.input_mean == layout.input_mean
    for matched in (layout.match(reverse_columns(recording)).in_output_order, later.store.recordings[0]):
        np.testing.assert_array_equal(matched.behavior[:], recording.behavior)
        np.testing.assert_array_equal(matched.inputs[:], recording.inputs)
    assert layout.match(replace(recording, behavior_names=["px", "py"])).in_output_order.behavior is None
    assert "cannot be scored" in caplog.text
    with pytest.raises(ls.UserError, match="known inputs"):
        layout.match(replace(recording, input_names=["go", "reward"]))


@pytest.mark.parametrize("field", ["neural", "behavior", "inputs", "condition", "channel_id", "trial_id"])
def test_a_change_in_any_field_prevents_a_resume(field):
    recording = make_named_recording(condition=np.arange(24) % 3, channel_id=np.arange(10, 20))
    data = RecordingDataModule([recording])
    checkpoint = {"data_checksum": data.checksum, "field_checksums": data.field_checksums}
    RecordingDataModule([replace(recording)], batch_size=5).check_unchanged(checkpoint)
    values = getattr(recording, field).copy()
    values.flat[-1] += 1
    with pytest.raises(ls.UserError, match=f"has changed.*{field}"):
        RecordingDataModule([replace(recording, **{field: values})]).check_unchanged(checkpoint)
