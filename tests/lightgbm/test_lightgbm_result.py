"""The booster that `train` gives is a stock LightGBM model."""

import subprocess
import sys

import numpy as np
from lightgbm_helpers import (
    labelled,
    with_categories,
)


def test_the_booster_needs_no_raymesh_and_holds_no_network(warm, tmp_path):
    frame = labelled("multiclass")
    result = warm.train({"objective": "multiclass"}, frame, 2)
    result.booster.save_model(tmp_path / "model.txt")
    with_categories(frame).to_pickle(tmp_path / "rows.pickle")
    program = (
        "import sys; sys.modules['raymesh'] = sys.modules['sklearn'] = None\n"
        "import lightgbm, numpy, pandas\n"
        "booster = lightgbm.Booster(model_file='model.txt')\n"
        "numpy.save('out', booster.predict(pandas.read_pickle('rows.pickle')))\n"
    )

    subprocess.run([sys.executable, "-c", program], cwd=tmp_path, check=True)

    np.testing.assert_array_equal(np.load(tmp_path / "out.npy"), result.predict(frame))
    text = (tmp_path / "model.txt").read_text()
    assert not [word for word in ("machine", "listen_port", "127.0.0.1") if word in text]
    assert result.booster.params["objective"] == "multiclass"
    contributions = result.predict(frame, pred_contrib=True).reshape(len(frame), 3, -1)
    np.testing.assert_allclose(contributions.sum(2), result.predict(frame, raw_score=True))
