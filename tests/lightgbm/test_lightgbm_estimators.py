"""The scikit-learn estimators."""

import functools
import pickle
import subprocess
import sys
import threading

import lightgbm
import numpy as np
import pandas as pd
import pytest
from lightgbm_helpers import STORED, labelled, with_categories
from sklearn.base import clone
from sklearn.metrics import ndcg_score
from sklearn.model_selection import GridSearchCV, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer
from sklearn.utils.estimator_checks import estimator_checks_generator
from waiting import until

from raymesh import ConfigError
from raymesh.lightgbm import Classifier, Ranker, Regressor, load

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


def test_class_weights_name_the_labels_as_they_are(on):
    model = Classifier(**on, class_weight={"2": 9}).fit(X, Y.astype(str))
    expected = Classifier(**on).fit(X, Y, WEIGHTS)
    np.testing.assert_array_equal(model.predict_proba(X), expected.predict_proba(X))
    with pytest.raises(ConfigError, match="class_weight names"):
        model.fit(X, Y)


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


WEIGHTS = 1 + 8.0 * (Y == 2).to_numpy()


@pytest.mark.parametrize("training_weights", [None, WEIGHTS[::-1]])
@pytest.mark.parametrize("given", [[None, WEIGHTS, WEIGHTS], {1: WEIGHTS, 2: WEIGHTS}])
def test_each_eval_set_has_its_own_weights(on, training_weights, given):
    sets = [(X.copy(), Y), (X.copy(), Y), (X, Y)]
    model = Regressor(**on).fit(X, Y, training_weights, eval_set=sets, eval_sample_weight=given)
    errors = (model.predict(X) - Y) ** 2
    weighted = np.average(errors, weights=WEIGHTS)
    got = {name: metrics["l2"][-1] for name, metrics in model.evals_result_.items()}
    assert got == pytest.approx(
        {"valid_0": errors.mean(), "valid_1": weighted, "training": weighted}
    )
    alone = Regressor(**on).fit(X, Y, training_weights)
    np.testing.assert_array_equal(model.predict(X), alone.predict(X))


def test_the_training_pair_has_its_own_queries_and_never_stops_a_fit(on):
    x, y = X[["a", "b"]], Y
    own = {"eval_set": [(x, y)], "eval_qid": [np.arange(600) // 200]}
    model = Ranker(**on, eval_at=[200], label_gain=[0, 1, 2]).fit(x, y, group=[2.0] * 300, **own)
    by_ties = model.predict(x) - 1e-12 * np.arange(600)
    expected = ndcg_score(y.to_numpy().reshape(3, -1), by_ties.reshape(3, -1))
    assert model.evals_result_["training"]["ndcg@200"][-1] == pytest.approx(expected)
    with pytest.raises(ConfigError, match="that it isn't trained on"):
        model.set_params(early_stopping_rounds=1).fit(x, y, group=[2] * 300, **own)


def test_eval_weights_that_are_all_zero_are_refused(on):
    with pytest.raises(ConfigError, match=r"every weight of .*valid_0.* is zero"):
        Regressor(**on).fit(X, Y, eval_set=[(X[:9], Y[:9])], eval_sample_weight=[np.zeros(9)])


def mean_weight(weight):
    return "found", np.mean(weight), False


@pytest.mark.parametrize(
    ("metric", "expected"),
    [
        (lambda y, p, wt=None: mean_weight(wt), WEIGHTS.mean()),
        (lambda y, p, weight=1.0: mean_weight(weight), WEIGHTS.mean()),
        (lambda y, p, *, sample_weight=None: mean_weight(sample_weight), WEIGHTS.mean()),
        (lambda y, p, k=2, weight=None, **_: mean_weight(k * weight), 2 * WEIGHTS.mean()),
        (lambda y, p, wt=None, sizes=None: mean_weight(sizes), 300),
        (lambda y, p, gamma=2.0: mean_weight(gamma), 2),
        (functools.partial(lambda y, p, weight: mean_weight(weight), weight=5), 5),
    ],
)
def test_a_functions_parameters_get_what_they_ask_for(on, metric, expected):
    own = {"eval_set": [(X, Y)], "eval_group": [[300, 300]], "eval_metric": metric}
    model = Ranker(**on).fit(X, Y, WEIGHTS, group=[300, 300], **own)
    assert model.evals_result_["training"]["found"][-1] == pytest.approx(expected)


def test_an_objective_whose_weight_has_a_default_gets_the_weights(on):
    def squared(y_true, y_pred, weight=None):
        return (y_pred - y_true) * weight, weight

    ours = Regressor(**on, objective=squared).fit(X, Y, WEIGHTS)
    built_in = Regressor(**on, boost_from_average=False).fit(X, Y, WEIGHTS)
    np.testing.assert_allclose(ours.predict(X), built_in.predict(X), atol=1e-5)


def test_an_estimator_goes_on_from_itself_and_outlives_a_failed_fit(on):
    names = np.array(["ant", "bee", "cat"])
    model = Classifier(**on).fit(X, names[Y])
    assert model.fit(X, names[Y], init_model=model).booster_.current_iteration() == 20
    before = model.predict(X)
    with pytest.raises(ConfigError, match="must have those of init_model"):
        model.fit(X[["a"]], np.array(["dog", "bee", "cat"])[Y], init_model=model)
    assert model.n_features_in_ == 7 and (model.predict(X) == before).all()


@pytest.mark.parametrize(
    ("old", "new"), [(["ant", "bee", "cat"], ["dog", "bee", "cat"]), ([0, 1, 2], [0, 1, 5])]
)
def test_every_form_of_a_classifiers_model_names_its_classes(on, tmp_path, old, new):
    first = Classifier(**on, num_class=5).fit(X, np.array(old)[Y])
    assert first.predict_proba(X).shape == (600, 3)
    first.result_.save(tmp_path / "model.json")
    first.booster_.save_model(tmp_path / "model.txt")
    loaded = load(tmp_path / "model.json")
    assert loaded.classes == (None if old == [0, 1, 2] else old)
    for start in (first, first.result_, first.booster_, loaded, tmp_path / "model.txt"):
        second = Classifier(**on).fit(X, np.array(old)[Y], init_model=start)
        assert second.booster_.current_iteration() == 20
        with pytest.raises(ConfigError, match="must have those of init_model"):
            Classifier(**on).fit(X, np.array(new)[Y], init_model=start)


def test_a_stock_classifier_goes_on_only_with_its_classes(on):
    x, old, new = X[["a", "b"]], np.array([*"abc"])[Y], np.array([*"dbc"])[Y]
    stock = lightgbm.LGBMClassifier(n_estimators=10, verbosity=-1).fit(x, old)
    for start in (stock, stock.booster_):
        assert Classifier(**on).fit(x, old, init_model=start).result_.classes == [*"abc"]
        with pytest.raises(ConfigError, match="init_model"):
            Classifier(**on).fit(x, new, init_model=start)


def test_fit_takes_what_lightgbms_takes_and_gives_its_attributes(on):
    x, held = X[["a", "b", "c"]].to_numpy(), slice(0, 200)
    scores = np.random.default_rng(0).normal(0, 0.3, (600, 3))

    def fitted(model):
        return model.fit(
            x,
            Y,
            None,
            scores,
            eval_X=x[held],
            eval_y=Y[held],
            eval_init_score=[scores[held].ravel("F")],
            eval_class_weight=[{0: 5}],
            eval_metric="binary_error",
            feature_name=["one", "two", "three"],
            callbacks=[lightgbm.reset_parameter(learning_rate=lambda done: 0.3 / (1 + done))],
        )

    ours = fitted(Classifier(**on, num_leaves=4))
    stock = fitted(lightgbm.LGBMClassifier(n_estimators=10, num_leaves=4, verbosity=-1))

    assert isinstance(ours, lightgbm.LGBMClassifier)
    for name in ("feature_name_", "objective_", "n_features_", "n_iter_", "best_iteration_"):
        assert getattr(ours, name) == getattr(stock, name)
    assert ours.best_score_["valid_0"] == pytest.approx(stock.best_score_["valid_0"], abs=1e-5)
    table = X[["a", "b", "c"]]
    np.testing.assert_allclose(ours.decision_function(table), stock.decision_function(table), 1e-4)


def test_only_a_validation_set_may_have_initial_scores(on):
    plain = Regressor(**on).fit(X, Y)
    model = Regressor(**on).fit(X, Y, eval_X=X[:99], eval_y=Y[:99], eval_init_score=[np.ones(99)])
    np.testing.assert_array_equal(model.predict(X), plain.predict(X))
    expected = np.mean((plain.predict(X[:99]) + 1 - Y[:99]) ** 2)
    assert model.best_score_["valid_0"]["l2"] == pytest.approx(expected)


def test_callbacks_run_on_the_thread_that_fits(on):
    threads = set()
    Regressor(**on).fit(X, Y, callbacks=[lambda _: threads.add(threading.current_thread())])
    assert threads == {threading.current_thread()}


def test_the_booster_explains_text_and_dates_and_a_pickle_names_one_class_of_ours(on):
    x = X.assign(day=pd.date_range("2024", periods=600))
    model = Regressor(**on).fit(x, Y)

    contributions = model.booster_.predict(x, num_iteration=-1, pred_contrib=True)

    np.testing.assert_allclose(contributions.sum(axis=1), model.predict(x))
    assert type(pickle.loads(pickle.dumps(model.booster_))) is lightgbm.Booster
    pickled = pickle.dumps(model)
    assert b"raymesh.lightgbm._" not in pickled and b"TrainResult" not in pickled
    np.testing.assert_array_equal(pickle.loads(pickled).predict(x), model.predict(x))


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
