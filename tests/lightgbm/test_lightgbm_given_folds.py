"""Cross-validation on the folds of a column."""

import lightgbm
import numpy as np
import pandas as pd
import pytest
from lightgbm_helpers import labelled, stock_dataset

from raymesh import ConfigError
from raymesh.lightgbm import prepare

FRAME = labelled("l2").assign(city="one")
FOLD = np.arange(1200) // 300
DAYS = pd.to_datetime(["2023-12-30", "2024-01-15", "2024-02-01", "2024-10-02"])[FOLD]


def cv(mesh, frame, scale=1, script=(), group=None, objective="l2", **options):
    with mesh.standing_in():
        prepared = prepare(mesh, frame, scale=scale, label="y", fold="fold", group=group).result()
        mesh.script = script
        return prepared.cv(
            {"num_leaves": 4, "objective": objective, "metric": "l2"}, num_boost_round=8, **options
        ).result()


@pytest.mark.parametrize("expanding", [False, True])
@pytest.mark.parametrize("values", [FOLD * 10 - 5, DAYS, DAYS.strftime("%m/%d/%Y")], ids=type)
def test_it_gives_what_lightgbm_does_on_those_folds(solo, values, expanding):
    pairs = [
        (np.flatnonzero(each > FOLD if expanding else each != FOLD), np.flatnonzero(each == FOLD))
        for each in range(expanding, 4)
    ]
    params = {"objective": "l2", "num_leaves": 4, "verbosity": -1}
    stock = lightgbm.cv(params, stock_dataset(FRAME), 8, folds=pairs)

    found = cv(solo, FRAME.assign(fold=values), expanding=expanding)

    assert list(found) == list(stock)
    for key, expected in stock.items():
        np.testing.assert_allclose(found[key], expected, rtol=1e-4)


def test_rows_in_the_order_of_time_are_trained_on_by_all_members(warm):
    def squared(predictions, rows):
        assert len(predictions) % 300, "one member has whole folds"
        return predictions - rows.get_label(), np.ones(len(predictions))

    frame, options = FRAME.assign(fold=FOLD), {"expanding": True, "objective": squared}
    found = cv(warm, frame, 2, **options)
    assert found == cv(warm, frame.sample(frac=1, random_state=0), 3, [(2, 3)], **options)


@pytest.mark.parametrize(
    ("values", "options", "message"),
    [
        (np.array([*"abcd"])[FOLD], {"expanding": True}, "folds that have an order"),
        (FOLD, {"nfold": 3}, "nfold is 3, but the fold column has 4"),
        (FOLD * 0, {}, "one value only"),
        (np.arange(1200), {}, "over 100 values"),
        (np.where(FOLD, FOLD, np.nan), {}, "holds a null"),
        (FOLD, {"group": "rare"}, "one query are in several folds"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_folds_that_cannot_work_are_refused(solo, values, options, message):
    with pytest.raises(ConfigError, match=message):
        cv(solo, FRAME.assign(fold=values), **options)
