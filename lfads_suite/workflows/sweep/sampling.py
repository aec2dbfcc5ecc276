"""Values for a new trial, from Optuna's TPE sampler."""

import json
from functools import partial

import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution
from optuna.trial import FrozenTrial, TrialState, create_trial

from lfads_suite.workflows.sweep.space import Choices, Range, Space
from lfads_suite.workflows.sweep.state import FAILURES, TrialSegment, Values

RANDOM_TRIAL_COUNT = 8
MAX_DRAWS = 200  # without new values before a space of choices counts as exhausted


def propose_values(
    space: Space, default_values: Values, trials: list[list[TrialSegment]], seed: int
) -> Values | None:
    """Return values that none of `trials` has started with; None if the space is exhausted.

    The first trial takes `default_values` where the space allows. The study is rebuilt from the trials so
    far, so a resumed sweep needs no other state.
    """
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    seed = (seed * 1_000_003 + len(trials)) % 2**32
    sampler = optuna.samplers.TPESampler(n_startup_trials=RANDOM_TRIAL_COUNT, seed=seed)
    study = optuna.create_study(direction="maximize", sampler=sampler)
    distributions = {key: _create_distribution(dimension) for key, dimension in space.items()}
    for segments in trials:
        study.add_trial(
            _create_optuna_trial(segments[-1], _encode_values(space, segments[0].values), distributions)
        )
    if not trials:
        study.enqueue_trial(_encode_values(space, default_values))
    tried = {json.dumps(segments[0].values) for segments in trials}
    for _ in range(MAX_DRAWS):
        params = study.ask(distributions).params
        values = {
            key: dimension.choices[params[key]] if isinstance(dimension, Choices) else params[key]
            for key, dimension in space.items()
        }
        if json.dumps(values) not in tried:
            return values
        if study.sampler is sampler:  # TPE would propose_values the same values again
            study.sampler = optuna.samplers.RandomSampler(seed)
    return None


def _create_distribution(dimension: Range | Choices) -> BaseDistribution:
    if isinstance(dimension, Choices):  # by index, since a choice may be a list
        return CategoricalDistribution(range(len(dimension.choices)))
    if dimension.is_integer:
        return IntDistribution(int(dimension.low), int(dimension.high), log=dimension.log)
    return FloatDistribution(dimension.low, dimension.high, log=dimension.log)


def _encode_values(space: Space, values: Values) -> dict[str, float]:
    params: dict[str, float] = {}
    for key, dimension in space.items():
        if isinstance(dimension, Choices) and values[key] in dimension.choices:
            params[key] = dimension.choices.index(values[key])
        elif isinstance(dimension, Range) and isinstance(value := values[key], int | float):
            params[key] = dimension.clip(value)
    return params


def _create_optuna_trial(
    last: TrialSegment, params: dict[str, float], distributions: dict[str, BaseDistribution]
) -> FrozenTrial:
    create = partial(create_trial, params=params, distributions=distributions)
    if last.status in FAILURES:  # TPE ignores a failed trial, but learns to avoid a pruned one
        return create(state=TrialState.PRUNED)
    if last.status == "stopped" and last.best_score is not None:
        return create(state=TrialState.PRUNED, intermediate_values={last.epoch: last.best_score})
    if last.status == "finished":
        return create(state=TrialState.COMPLETE, value=last.best_score)
    return create(state=TrialState.RUNNING)
