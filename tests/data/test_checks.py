import numpy as np
import pytest
from scipy.signal import lfilter

from lfads_suite.data.checks import find_problems, validate_recording
from lfads_suite.data.module import RecordingDataModule
from lfads_suite.data.recording import Recording
from lfads_suite.data.simulators.lorenz import simulate_lorenz
from lfads_suite.errors import UserError


def spikes(seed=0, gain=1.0):
    rng = np.random.default_rng(seed)
    return rng.poisson(rng.uniform(0.05, 0.5, 20) * gain, (200, 50, 20)).astype(np.float32)


def found(neural, bin_s=0.02, **fields):
    return [(f.kind, f.channels) for f in find_problems(Recording(neural=neural, bin_s=bin_s, **fields))]


@pytest.mark.parametrize("seed", range(4))
def test_controls_are_quiet(seed):
    assert found(spikes(seed)) == found(spikes(seed).reshape(-1, 20)) == []
    assert find_problems(simulate_lorenz(n_trials=100, rate_hz=10 * 4**seed, seed=seed)) == []
    shared_gain = np.random.default_rng(seed).gamma(2, 20, (200, 50, 1))
    assert found(spikes(seed, shared_gain), bin_s=0.1) == []


def test_dead_duplicated_and_cross_talking_channels():
    neural = spikes()
    neural[..., 0], neural[..., 1], neural[..., 2] = 0, 3, np.nan
    neural[..., 5] = neural[..., 6] = neural[..., 4]
    neural[..., 8:10] += np.random.default_rng(1).poisson(0.3, (200, 50, 1))
    assert found(neural) == [
        ("silent", (0,)),
        ("constant", (1,)),
        ("missing", (2,)),
        ("duplicate", (4, 5, 6)),
        ("cross-talk", (8, 9)),
    ]
    screened = validate_recording(Recording(neural=neural, bin_s=0.02))
    assert screened.twin_of[3:11].tolist() == [3, 4, 4, 4, 7, 8, 8, 10]


def test_screening_looks_at_training_trials_only():
    neural = spikes()
    neural[20:, :, 1] = neural[20:, :, 0]
    assert validate_recording(Recording(neural=neural, bin_s=0.02)).twin_of[1] == 0
    split = np.repeat(["train", "valid", "test"], [20, 90, 90])
    assert validate_recording(Recording(neural=neural, bin_s=0.02, split=split)).twin_of is None


def test_drift():
    neural = spikes(gain=np.linspace(1, 3, 200)[:, None, None])
    assert found(neural) == found(neural.reshape(-1, 20)) == found(neural - 1.5) == [("drift", ())]
    order = np.random.default_rng(0).permutation(200)
    assert found(neural[order], start_s=2.0 * order) == [("drift", ())]
    blocks = np.arange(200) // 100
    assert found(spikes(gain=1 + 2 * blocks[:, None, None]), condition=blocks) == []
    neural = spikes()
    neural[120:, :, 7] = 0
    assert found(neural) == [("drift", (7,))]


def test_impossible_rates(caplog):
    with pytest.raises(UserError, match="Impossible firing rates.*not ms"):
        validate_recording(Recording(neural=spikes(), bin_s=20))
    with pytest.raises(UserError, match="No channel ever changes"):
        validate_recording(Recording(neural=spikes() * 0, bin_s=0.02))
    validate_recording(Recording(neural=spikes(gain=700), bin_s=0.02))
    assert "Impossible firing rates for neurons" in caplog.text


def test_padding_is_ignored():
    neural = spikes()
    neural[:, 40:] = 1e6
    assert found(neural, lengths=np.full(200, 40)) == []


@pytest.mark.slow
def test_a_duplicated_channel_is_not_copied_through(monkeypatch):
    """The spikes are pure noise, so rates that follow them can only have been copied."""
    from support.helpers import quick_fit

    neural = np.random.default_rng(0).poisson(1.0, (400, 10, 8))
    neural[..., 1:4] = neural[..., :1]
    recording = Recording(neural=neural[:300], bin_s=0.02)

    def copying():
        settings = {"context_lag": 0, "kl_input_weight": 0.01, "max_epochs": 80, "patience": None}
        rates = quick_fit(recording, batch_size=32, **settings).infer(neural[300:]).rates
        return np.cov(rates[..., 1].ravel(), neural[300:, :, 1].ravel())[0, 1]

    screened = copying()
    monkeypatch.setattr("lfads_suite.data.module.validate_recording", lambda recording, count_unit: recording)
    unscreened = copying()
    assert abs(screened) < 0.05 and unscreened > 0.3, (screened, unscreened)


@pytest.mark.parametrize("shape", [(40, 50), (3000,)])
@pytest.mark.parametrize("are_counts", [True, False])
def test_training_refuses_an_array_whose_last_axis_is_time(shape, are_counts):
    rng = np.random.default_rng(0)
    latents = lfilter([0.44], [1, -0.9], rng.normal(size=(*shape, 3)), axis=-2)
    rates = np.exp(0.3 * latents @ rng.normal(size=(3, 120)) + rng.normal(size=120))
    neural = rng.poisson(rates) if are_counts else rng.normal(rates)
    RecordingDataModule([Recording(neural, 0.02)])
    transposed = neural.swapaxes(-1, -2)
    with pytest.raises(UserError, match="varies like time"):
        RecordingDataModule([Recording(transposed, 0.02)])
    RecordingDataModule([Recording(transposed, 0.02, channel_id=np.arange(shape[-1]))])
