"""Search spaces, and the input that is refused before a worker starts."""

import numpy as np
import pytest
from support.sweep_cases import tiny_config, write_toy

from lfads_suite.config import compose, flatten, options
from lfads_suite.errors import UserError
from lfads_suite.workflows.fitting import parse_model_settings
from lfads_suite.workflows.sweep.command import run_sweep
from lfads_suite.workflows.sweep.pool import TrialResources, allocate_trial_resources
from lfads_suite.workflows.sweep.settings import SweepSettings
from lfads_suite.workflows.sweep.space import Choices, Range, make_space, serialize_space


@pytest.fixture(scope="module")
def lfads():
    return compose("train")


@pytest.mark.parametrize("overrides", [*options("space"), "lfads model.causal=true"])
def test_each_model_has_a_space_around_its_defaults(overrides):
    config = compose("train", f"model={overrides}".split())
    model_class, settings = parse_model_settings(config)
    resolved = model_class.settings_class.parse(settings, "model.").model_dump()
    space, defaults = make_space(config, {}, True), dict(flatten(config | {"model": resolved}))
    for key, dimension in space.items():
        if isinstance(dimension, Choices):
            assert defaults[key] in dimension.choices, key
        else:
            assert dimension.low < defaults[key] < dimension.high, key
    assert make_space(config, serialize_space(space), False) == space


def test_own_entries_add_replace_and_remove(lfads):
    user_entries = {
        "model": {"factor_dim": {"low": 4, "high": 9}, "dropout": None, "learning_rate": {"high": 0.5}},
        "model.kl_ic_weight": [0, 1],
        "model.gradient_clip": {"low": 1, "high": 9},
        "data": {"batch_size": [8, 16]},
    }
    default, space = make_space(lfads, {}, True), make_space(lfads, user_entries, True)
    assert "model.dropout" in default and "model.dropout" not in space
    assert space["model.factor_dim"].is_integer and not space["model.gradient_clip"].is_integer
    assert space["model.learning_rate"] == Range(low=default["model.learning_rate"].low, high=0.5, log=True)
    assert space["model.kl_ic_weight"] == Choices([0, 1]) and space["data.batch_size"] == Choices([8, 16])


def test_a_value_that_the_user_set_is_not_searched(lfads):
    config = lfads | {"model": lfads["model"] | {"dropout": 0.123}}
    dropped = (
        make_space(lfads, {}, True).keys() - make_space(config, {}, True, ["model.learning_rate"]).keys()
    )
    assert dropped == {"model.dropout", "model.learning_rate"}


def test_a_default_space_asks_for_no_more_factors_than_channels():
    space = make_space(compose("train", ["model=pca"]), {}, True, channel_count=5)
    assert space["model.factor_dim"] == Choices(["auto", 2, 4])


def test_mutations_move_and_stay_in_range():
    rng = np.random.default_rng(0)
    for span in (Range(low=0.0, high=0.5), Range(low=1e-4, high=1.0, log=True), Range(low=2, high=40)):
        values = [span.high]
        for _ in range(500):
            values.append(span.mutate(values[-1], rng))
        assert (min(values), max(values)) == (span.low, span.high) and len(set(values)) > 20
        assert {type(value) for value in values} == {type(span.low)}


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("+sweep.space.model.learning_rat=[0.1]", "Did you mean model.learning_rate"),
        ("+sweep.space.dropout=[0.1]", "Did you mean model.dropout"),
        ("+sweep.space.model.dropout={low:0,high:1.5}", "model.dropout=1.5 is not allowed"),
        ("+sweep.space.model.dropout={low:0.5,high:0.1}", "low below high"),
        ("+sweep.space.model.dropout={low:0,high:0.5,log:true}", "above zero"),
        ("+sweep.space.model.dropout={min:0,max:0.5}", "Did you mean|no setting"),
        ("+sweep.space.model.dropout=[]", r"Give \[choices\]"),
        ("+sweep.space.model.factor_dim={low:1.5,high:8}", "model.factor_dim=1.5 is not allowed"),
        ("+sweep.space.data.valid_fraction=[0.1,0.5]", "same validation data"),
        ("+sweep.space.model.likelihood=[poisson,gaussian]", "different units"),
        ("sweep.default_space=false", "nothing to search"),
        ("sweep=pbt sweep.default_space=false +sweep.space.model.ic_dim=[2,3]", "Use sweep=search"),
        ("sweep=pbt sweep.trials=1", "size of the population"),
        ("sweep.trials=null", "never end"),
        ("sweep.trials=1000000", "sweep.trials=1000000 is not allowed"),
        ("sweep.folds=6", "number of usable folds is 5"),
        ("trainer=ddp", "one device"),
        ("data.path=absent.h5", "absent.h5"),
    ],
)
def test_bad_input_is_refused_before_any_worker_or_folder(overrides, message, tmp_path):
    config = tiny_config(write_toy(tmp_path), tmp_path / "run", *overrides.split())
    with pytest.raises(UserError, match=message):
        run_sweep(config, lambda coordinator: pytest.fail("workers were started"))
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("nodes", "changes", "accelerator", "resources", "slots"),
    [
        ([{"CPU": 2}], {}, "auto", TrialResources(1, 0), 2),
        ([{"CPU": 64}], {"trials": 8}, "auto", TrialResources(8, 0), 8),
        ([{"CPU": 6}, {"CPU": 6}], {"trials": 3}, "auto", TrialResources(3, 0), 4),
        ([{"CPU": 64}], {"trials": None}, "auto", TrialResources(1, 0), 64),
        ([{"CPU": 16, "GPU": 2}, {"CPU": 8}], {"trials_per_gpu": 3}, "auto", TrialResources(1, 0.3333), 6),
        ([{"CPU": 16, "GPU": 2}], {"threads": 5}, "cpu", TrialResources(5, 0), 3),
    ],
)
def test_cores_and_gpus_are_divided(nodes, changes, accelerator, resources, slots):
    settings = SweepSettings.parse(compose("sweep")["sweep"] | changes)
    assert (
        allocate_trial_resources(nodes, settings, accelerator) == resources
        and resources.count_slots(nodes) == slots
    )


def test_a_trial_that_fits_no_node_is_refused():
    settings = SweepSettings.parse(compose("sweep")["sweep"] | {"threads": 4})
    with pytest.raises(UserError, match="Lower sweep.threads"):
        allocate_trial_resources([{"CPU": 2}, {"CPU": 2}], settings, "auto")
    with pytest.raises(UserError, match="no node has one"):
        allocate_trial_resources([{"CPU": 8}], settings, "gpu")
