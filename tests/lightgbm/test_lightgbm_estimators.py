"""The scikit-learn estimators."""

import pickle
import subprocess
import sys

import lightgbm
import numpy as np
import pandas as pd
import pytest
from lightgbm_helpers import STORED, labelled, with_categories
from sklearn.base import clone
from sklearn.model_selection import GridSearchCV, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer
from sklearn.utils.estimator_checks import estimator_checks_generator
from waiting import until

from raymesh import ConfigError
from raymesh.lightgbm import Classifier, Ranker, Regressor

FRAME = labelled("multiclass", 600)
X, Y = FRAME.drop(columns="y"), FRAME["y"]
NOT_APPLYING = {
    "check_sample_weight_equivalence_on_dense_data",
    "check_sample_weight_equivalence_on_sparse_data",
}


@pytest.fixture
def on(solo):
    """What an estimator needs to train in this process."""
    with solo.standing_in():
        yield {"mesh": solo, "n_estimators": 10}


class OneQuery(Ranker):
    """The checks give no queries, and labels that are no grades."""

    def fit(self, X, y, sample_weight=None):
        y = y if y is None else np.minimum(np.abs(np.floor(np.asarray(y, float))), 30)
        return super().fit(
            X,
            y,
            sample_weight,
            qid=None if y is None else np.zeros(len(y)),
            group=[0] if y is None else None,
        )


@pytest.mark.parametrize("kind", [Classifier, Regressor, OneQuery])
def test_scikit_learns_checks(on, kind):
    failures = {}
    for estimator, check in estimator_checks_generator(
        kind(**on, min_child_samples=2, learning_rate=0.3)
    ):
        name = check.func.__name__
        try:
            if name not in NOT_APPLYING:
                check(estimator)
        except Exception as error:
            if type(error).__name__ != "SkipTest":
                failures[name] = repr(error)[:300]
    assert not failures


@pytest.mark.parametrize("labels", [["b", "c", "a"], [30, -1, 7], [True, False, True]])
def test_a_classifier_is_lightgbms_for_any_labels_and_weights(on, labels):
    y, weights = np.array(labels)[Y], np.linspace(0.5, 2, len(Y))
    options = {"class_weight": "balanced", "num_leaves": 4, "min_data_in_leaf": 30}
    ours = Classifier(**on, **options).fit(X, y, weights, eval_set=[(X[:99], y[:99])])
    stock = lightgbm.LGBMClassifier(n_estimators=10, verbosity=-1, **options)
    stock.fit(coded := with_categories(X), y, sample_weight=weights)
    np.testing.assert_array_equal(ours.classes_, stock.classes_)
    reordered = X[X.columns[::-1]]
    np.testing.assert_allclose(ours.predict_proba(reordered), stock.predict_proba(coded), atol=1e-5)
    np.testing.assert_array_equal(ours.predict(X), stock.predict(coded))
    np.testing.assert_array_equal(ours.feature_importances_, stock.feature_importances_)
    assert [len(values) for values in ours.evals_result_["valid_0"].values()] == [10]


def test_pandas_labels_come_back_as_they_were(on):
    for y in (Y.astype("Int64") + 5, pd.cut(Y, 3)):
        predicted = Classifier(**on).fit(X, y).predict(X)
        assert {type(each) for each in predicted} == {type(y.iloc[0])} and {*predicted} == {*y}
    with pytest.raises(ConfigError, match="no probabilities"):
        Classifier(**on, objective="regression").fit(X, Y)


def test_functions_early_stopping_and_going_on(on):
    def squared(y_true, y_pred):
        return y_pred - y_true, np.ones(len(y_true))

    def worst(y_true, y_pred):
        return "worst", np.abs(y_true - y_pred).max(), False

    options = {"eval_set": [(X[400:], Y[400:])], "eval_metric": ["l1", worst]}
    model = Regressor(**on, objective=squared, learning_rate=1, early_stopping_rounds=2)
    model.fit(X[:400], Y[:400], **options)
    assert (
        list(model.evals_result_["valid_0"]) == ["l1", "l2", "worst"]
        and 0 < model.best_iteration_ < 8
    )
    longer = Regressor(**on).fit(X, Y, init_model=model)
    assert longer.booster_.current_iteration() == model.best_iteration_ + 10
    with pytest.raises(ConfigError, match="num_leafs"):
        model.set_params(num_leafs=3)


def test_a_ranker_takes_the_queries_sizes_or_ids(on):
    frame = labelled("lambdarank", 600)
    x, sizes = frame.drop(columns=["y", "query"]), frame.groupby("query").size()
    options = {"eval_set": [(x.copy(), frame["y"])], "eval_group": [sizes]}
    by_size = Ranker(**on, eval_at=[3]).fit(x, frame["y"], group=sizes, **options)
    by_id = Ranker(**on).fit(x, frame["y"], qid=frame["query"])
    assert by_size.evals_result_["valid_0"]["ndcg@3"][-1] > 0.8
    assert np.corrcoef(by_size.predict(x), by_id.predict(x))[0, 1] > 0.9
    with pytest.raises(ConfigError, match="must add up to the 600 rows"):
        Ranker(**on).fit(x, frame["y"], group=frame["query"])


def test_all_else_imports_without_scikit_learn():
    program = (
        "import sys; sys.modules['sklearn'] = None; from raymesh.lightgbm import *; print(load)"
    )
    assert b"function load" in subprocess.check_output([sys.executable, "-c", program])


def test_a_stored_pickle_still_predicts():
    model = pickle.loads((STORED / "pickles-0.2/estimator.pickle").read_bytes())
    assert model.classes_.tolist() == ["a", "b", "c"] and model.get_params()["max_bin"] == 15
    assert (model.predict(X) == np.array(["a", "b", "c"])[Y]).mean() > 0.6


def test_a_search_shares_the_mesh_and_its_members_and_a_pickle_drops_them(mesh):
    before = len(mesh.status().result().groups)
    model = Classifier(mesh=mesh, scale=2, n_estimators=10)
    assert clone(model).mesh is mesh
    pipeline = make_pipeline(FunctionTransformer(), model)
    search = GridSearchCV(pipeline, {"classifier__max_bin": [2, 63]}, cv=2, error_score="raise")
    assert search.fit(X, Y).best_params_ == {"classifier__max_bin": 63}
    assert cross_val_score(model, X, Y, cv=2).min() > 0.5
    assert len(mesh.status().result().groups) <= before + 1
    copy = pickle.loads(pickle.dumps(search.best_estimator_))
    assert copy[-1].mesh is None and (copy.predict(X) == search.predict(X)).all()
    until(lambda: len(mesh.status().result().groups) == before)
