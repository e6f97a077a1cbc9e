"""The schema is complete, and each file in tests/saved gives its recorded answers. Never rewrite those files."""

import json
from dataclasses import fields, is_dataclass, replace

import numpy as np
import pandas as pd
import pytest
from saved_fits import CUSTOM_PRIORS, SAVED_DIRECTORY, compute_integrated_answers, compute_stored_answers

import taskzoo as tz
from taskzoo.inference.storage.codec import Record
from taskzoo.inference.storage.netcdf import FORMAT_VERSION, read_file
from taskzoo.inference.storage.schema import RECORD_TYPES, map_children

pytestmark = pytest.mark.filterwarnings(
    "ignore:The scores of", "ignore:The approximate", "ignore::taskzoo.ConvergenceWarning"
)


def get_case_name(path):
    return path.stem.split("-", 2)[2]


#: Formats of one case are adjacent, since they share their compiled programs.
PATHS = sorted(SAVED_DIRECTORY.glob("*.nc"), key=lambda path: (get_case_name(path), path.stem))


def load_with_answers(path):
    """Return the fit at `path`, the rows of a new task, and the recorded answers by name."""
    expected = json.loads(path.with_suffix(".json").read_text())
    new_rows = pd.DataFrame(expected.pop("new"))
    if "loo" in expected:
        expected["loo.row"], expected["loo.task"] = expected.pop("loo")
    return tz.load(path, prior=CUSTOM_PRIORS.get(get_case_name(path))), new_rows, expected


def assert_answers(actual, expected):
    for name, values in expected.items():
        np.testing.assert_allclose(np.asarray(actual[name], float), values, rtol=1e-6, atol=1e-9, err_msg=name)


def test_the_schema_has_every_attribute_of_its_types():
    for python_type, attributes, unsaved in RECORD_TYPES.values():
        names = [field.name for field in fields(python_type)] if is_dataclass(python_type) else python_type._fields
        assert sorted([*attributes.values(), *unsaved]) == sorted(names), python_type


def test_the_schema_has_every_public_prior_likelihood_and_method():
    public = [
        getattr(module, name)
        for module in (tz, tz.priors, tz.likelihoods)
        for name in module.__all__
        if name != "plots"
    ]
    bases = (tz.priors.Prior, tz.likelihoods.Likelihood, tz.NUTS.__base__)
    concrete = {value for value in public if isinstance(value, type) and issubclass(value, bases)} - set(bases)
    assert len(concrete) >= 19
    assert concrete <= {record_type.python_type for record_type in RECORD_TYPES.values()}


def test_the_schema_equals_the_keys_in_the_files_of_the_current_format():
    keys_by_record = {}

    def collect_keys(value):
        if isinstance(value, Record):
            keys_by_record[value.name] = set(value.fields)
            value = value.fields
        return map_children(collect_keys, value)

    for path in SAVED_DIRECTORY.glob(f"format-{FORMAT_VERSION}-*.nc"):
        collect_keys(read_file(path)[1])
    assert keys_by_record == {name: set(record_type.attributes) for name, record_type in RECORD_TYPES.items()}


def test_a_custom_prior_with_another_cluster_count_is_refused():
    prior = replace(CUSTOM_PRIORS["custom-mixture"], k=3)
    with pytest.raises(tz.DataError, match="not the one that was fitted"):
        tz.load(SAVED_DIRECTORY / "format-2-custom-mixture.nc", prior=prior)


@pytest.fixture
def priors_without_code(monkeypatch):
    """Make the built-in priors unusable, as a stand-in for any later change to them."""
    for record_type in RECORD_TYPES.values():
        prior_type = record_type.python_type
        if issubclass(prior_type, tz.priors.Prior) and prior_type.__name__ in tz.priors.__all__:
            monkeypatch.setattr(prior_type, "__call__", lambda *_: pytest.fail("The prior's code was called."))


BUILT_IN_PATHS = [path for path in PATHS if get_case_name(path) not in CUSTOM_PRIORS]


@pytest.mark.parametrize("path", BUILT_IN_PATHS, ids=lambda path: path.stem)
@pytest.mark.usefixtures("priors_without_code")
def test_file_gives_its_stored_answers_after_being_saved_again(path, tmp_path):
    fit, new_rows, expected = load_with_answers(path)
    fit.save(tmp_path / "fit.nc")
    actual = compute_stored_answers(tz.load(tmp_path / "fit.nc"), new_rows)
    assert_answers(actual, {name: values for name, values in expected.items() if name in actual})


@pytest.mark.parametrize("path", PATHS, ids=lambda path: path.stem)
@pytest.mark.slow
def test_file_gives_all_its_recorded_answers(path, request):
    if path in BUILT_IN_PATHS:
        request.getfixturevalue("priors_without_code")
    fit, new_rows, expected = load_with_answers(path)
    assert_answers(compute_stored_answers(fit, new_rows) | compute_integrated_answers(fit, new_rows), expected)
