"""What models return: tensors inside the package, arrays to users."""

from __future__ import annotations

import importlib
from dataclasses import dataclass, field
from types import ModuleType
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from lfads_suite.data.recording import is_one_clock
from lfads_suite.errors import UserError, make_missing_extra_error

if TYPE_CHECKING:  # figures use `Inference`, and do without torch
    import xarray
    from torch import Tensor

Mode = Literal["smooth", "filter", "predict"]

ARRAY_FIELDS = ("rates", "factors", "behavior", "rates_std", "factors_std", "behavior_std")
TRIAL_LABELS = ("trial_id", "condition", "split", "start_s", "lengths")
ATTRIBUTES = ("session", "bin_s", "mode", "horizon", "behavior_lag_s", "alignment_offset_s", "trusted")
INTERVAL_GAP_S = 1e-6  # pynapple alters intervals that touch
COLUMN_DIMENSIONS = {"rates": "channel", "factors": "factor", "behavior": "behavior_column"}


@dataclass
class Prediction:
    rates: Tensor  # [trial, time, channel]: the expected observation, in the data's units
    factors: Tensor  # [trial, time, factor]
    extras: dict[str, Tensor] = field(default_factory=dict)  # each [trial, time, ...]
    trial_extras: dict[str, Tensor] = field(default_factory=dict)  # each [trial, ...]
    behavior: Tensor | None = None  # [trial, time, k], from models that decode by themselves

    @classmethod
    def from_series(cls, series: dict[str, Tensor]) -> Prediction:
        """Return the inverse of `series`."""
        extras = dict(series)
        rates, factors, behavior = extras.pop("rates"), extras.pop("factors"), extras.pop("behavior", None)
        return cls(rates, factors, extras, behavior=behavior)

    def series(self) -> dict[str, Tensor]:
        """Return everything with a time axis, by its name in the output."""
        decoded = {} if self.behavior is None else {"behavior": self.behavior}
        return {"rates": self.rates, "factors": self.factors} | decoded | self.extras


@dataclass(repr=False)
class Inference:
    """The result of `model.infer` and of `stream.step`. A field that does not apply is None.

    Arrays are [trial, time, ...], [time, ...] for continuous data, and one bin's from a stream. Padding is NaN.

    Attributes:
        rates: The expected observation in each bin and channel, in the units of the input.
        factors: The model's latent state.
        behavior: The decoded behaviour.
        extras: The model's own outputs by name, such as `inferred_inputs`.
        channel_id: The id of each channel of `rates`.
        trial_id: The id of each trial.
        condition: The label of each trial, or of each bin of continuous data.
        split: The recording's own split.
        start_s: When each trial's first bin begins; a scalar for continuous data.
        alignment_offset_s: The start of each trial's first bin, relative to its alignment event.
        mode: "smooth", "filter" or "predict".
        horizon: The number of bins of look-ahead; 0 unless `mode` is "predict".
        behavior_names: The name of each column of `behavior`.
        behavior_lag_s: How much later than its bin each value of `behavior` is.
        trusted: The verdict of an aligned model.
        signal_quality: From a stream: near 1 while the input fits the model, and near 0 when it does not.
        rates_std: The standard deviation of `rates`, with `uncertainty=True`.
        factors_std: The same for `factors`.
        behavior_std: The same for `behavior`.
        bin_s: The bin width in seconds.
        lengths: The number of bins in each trial.
        session: The recording's session name.
        input_kl: The validation KL of each of LFADS's inferred inputs, in nats a trial.
        input_prior_std: The standard deviation of each inferred input's prior.
    """

    rates: np.ndarray
    factors: np.ndarray
    behavior: np.ndarray | None = None
    extras: dict[str, np.ndarray] = field(default_factory=dict)
    channel_id: np.ndarray | None = None
    trial_id: np.ndarray | None = None
    condition: np.ndarray | None = None
    split: np.ndarray | None = None
    start_s: float | np.ndarray | None = None
    alignment_offset_s: float | None = None
    mode: Mode | None = None
    horizon: int = 0
    behavior_names: list[str] | None = None
    behavior_lag_s: float | None = None
    trusted: bool | None = None
    signal_quality: float | None = None
    rates_std: np.ndarray | None = None
    factors_std: np.ndarray | None = None
    behavior_std: np.ndarray | None = None
    bin_s: float | None = None
    lengths: np.ndarray | None = None
    session: str | None = None
    input_kl: list[float] | None = None
    input_prior_std: list[float] | None = None

    @classmethod
    def of(cls, arrays: dict[str, np.ndarray], **labels: Any) -> Inference:
        extras = dict(arrays)
        labels |= {name: extras.pop(name, None) for name in ("rates_std", "factors_std", "behavior_std")}
        return cls(extras.pop("rates"), extras.pop("factors"), extras.pop("behavior", None), extras, **labels)

    def __repr__(self) -> str:
        labels = {
            name: getattr(self, name) for name in ("session", "mode", "bin_s", "trusted", "signal_quality")
        }
        parts = [f"{name}={value!r}" for name, value in labels.items() if value is not None]
        parts += [f"{name}: {list(values.shape)}" for name, values in self._get_arrays().items()]
        return f"Inference({', '.join(parts)})"

    def to_xarray(self) -> xarray.Dataset:
        """Return the outputs as a labelled dataset that shares their memory. It needs the `xarray` extra.

        Returns:
            A variable for each output. `rates` has the dimensions (trial, time, channel), or (time, channel) for
            continuous data. `time` is the start of each bin in seconds: from the alignment event if there is one,
            otherwise from the start of the trial, and on the session's clock for continuous data. The attribute
            `inference_mode` holds `mode`.
        """
        xarray, times_s = _import_extra("xarray"), self._get_times_s()
        leading = ("trial", "time")[3 - self.rates.ndim :]
        variables = {}
        for name, values in self._get_arrays().items():
            dimensions = leading if self._is_series(values) else leading[:1]
            column = COLUMN_DIMENSIONS.get(name.removesuffix("_std"), f"{name}_dim")
            columns = [column + f"_{index}" * bool(index) for index in range(values.ndim - len(dimensions))]
            variables[name] = (*dimensions, *columns), values
        coordinates: dict[str, Any] = {"time": ("time", times_s, {"units": "s"})}
        coordinates |= {COLUMN_DIMENSIONS[name]: ids for name, ids in self._get_column_labels().items()}
        coordinates |= {
            "trial" if name == "trial_id" else name: (leading[0], values)
            for name, values in self._get_row_labels().items()
        }
        # netCDF has neither None nor booleans, and SciPy's writer fails on an attribute named "mode".
        attributes = {
            "inference_mode" if name == "mode" else name: int(value) if isinstance(value, bool) else value
            for name in ATTRIBUTES
            if (value := getattr(self, name)) is not None
        }
        return xarray.Dataset(variables, coordinates, attributes)

    def to_pynapple(self) -> dict[str, Any]:
        """Return the outputs as pynapple objects, without padding. It needs the `pynapple` extra.

        Returns:
            A `TsdFrame` for each output with a time axis, by name, stamped with the start of each bin. Trial data
            adds `trials`, an `IntervalSet` with each trial's labels, and `trial_time_s`, a `Tsd` of each bin's time
            from its alignment event. Trials keep their times in the session, unless those are unknown or overlap.
            They are then laid end to end, one bin apart.
            Continuous data with conditions adds `epochs`, an `IntervalSet`. `behavior` has the time stamps of the
            other outputs, so each of its values estimates the behaviour `behavior_lag_s` after its stamp.
        """
        nap, times_s = _import_extra("pynapple"), self._get_times_s()
        assert self.bin_s is not None
        series = {name: values for name, values in self._get_arrays().items() if self._is_series(values)}
        if self.rates.ndim == 2:
            support, objects = nap.IntervalSet(times_s[0], times_s[-1] + self.bin_s), {}
            if self.condition is not None:
                codes = np.unique(self.condition, return_inverse=True)[1]  # NaN labels share one code
                first = np.flatnonzero(np.diff(codes, prepend=-1))
                ends_s = np.r_[times_s[first[1:]], support.end] - INTERVAL_GAP_S
                objects["epochs"] = nap.IntervalSet(
                    times_s[first], ends_s, metadata={"condition": self.condition[first]}
                )
        else:
            labels = self._get_row_labels()
            starts_s = self._assign_start_times(durations_s := labels["lengths"] * self.bin_s)
            order = np.argsort(starts_s)
            if self.alignment_offset_s is not None:
                labels["event_s"] = starts_s - self.alignment_offset_s
            ends_s = np.minimum((starts_s + durations_s)[order], np.r_[starts_s[order][1:], np.inf])
            metadata = {name: values[order] for name, values in labels.items()}
            support = nap.IntervalSet(starts_s[order], ends_s - INTERVAL_GAP_S, metadata=metadata)
            rows, bins = np.nonzero(np.arange(len(times_s)) < labels["lengths"][order, None])
            series = {name: values[order[rows], bins] for name, values in series.items()}
            trial_times_s, times_s = times_s[bins], starts_s[order[rows]] + bins * self.bin_s
            objects = {
                "trials": support,
                "trial_time_s": nap.Tsd(times_s, trial_times_s, time_support=support),
            }
        columns = self._get_column_labels()
        return objects | {
            name: nap.TsdFrame(
                times_s,
                values.reshape(len(values), -1),
                time_support=support,
                columns=columns.get(name.removesuffix("_std")),
            )
            for name, values in series.items()
        }

    def _get_arrays(self) -> dict[str, np.ndarray]:
        arrays = {name: getattr(self, name) for name in ARRAY_FIELDS} | self.extras
        return {name: values for name, values in arrays.items() if values is not None}

    def _is_series(self, values: np.ndarray) -> bool:
        return values.ndim >= self.rates.ndim and values.shape[: self.rates.ndim - 1] == self.rates.shape[:-1]

    def _get_times_s(self) -> np.ndarray:
        if self.bin_s is None or self.rates.ndim < 2:
            raise UserError(
                "This output has no time axis. Convert the result of model.infer, not a stream's step."
            )
        first_s = self.start_s if self.rates.ndim == 2 else self.alignment_offset_s
        # Rounding lets `sel(time=0.1)` find its bin.
        return np.round((first_s or 0.0) + np.arange(self.rates.shape[-2]) * self.bin_s, 9)

    def _get_row_labels(self) -> dict[str, np.ndarray]:
        """Return the labels of each trial, or of each bin of continuous data."""
        return {name: getattr(self, name) for name in TRIAL_LABELS if np.ndim(getattr(self, name))}

    def _get_column_labels(self) -> dict[str, Any]:
        labels = {
            "rates": self.channel_id,
            "behavior": None if self.behavior is None else self.behavior_names,
        }
        return {name: values for name, values in labels.items() if values is not None}

    def _assign_start_times(self, durations_s: np.ndarray) -> np.ndarray:
        """Return the session's start times if trials overlap by less than half a bin, or else consecutive ones."""
        assert self.bin_s is not None
        if self.start_s is not None and is_one_clock(self.start_s, len(durations_s)):
            starts_s = np.asarray(self.start_s, float)
            order = np.argsort(starts_s)
            if np.all(np.diff(starts_s[order]) > durations_s[order[:-1]] - self.bin_s / 2):
                return starts_s
        return np.cumsum(np.r_[0, durations_s[:-1] + self.bin_s])


def _import_extra(name: str) -> ModuleType:
    try:
        return importlib.import_module(name)
    except ImportError as error:
        raise make_missing_extra_error(f"to_{name}", name) from error
