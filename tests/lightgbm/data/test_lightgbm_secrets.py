"""No error shows the secret in a URI. None of these URIs gets as far as a connection."""

from pathlib import Path

import pytest
from lightgbm_helpers import STORED, labelled
from pyarrow import fs

from raymesh import ConfigError
from raymesh.lightgbm import load
from raymesh.lightgbm._data import csv_rows, listing, parquet
from raymesh.lightgbm._data.blocks import ColumnRoles

SECRET = "wJalrXUtnFEMI"


def assert_hidden(call):
    with pytest.raises(ConfigError) as caught:
        call()
    error = caught.value
    assert "***" in str(error)
    while error is not None:
        assert SECRET not in repr(error)
        error = error.__cause__ or error.__context__


@pytest.mark.parametrize(
    "uri",
    [
        f"unknown://key:{SECRET}@bucket/rows",
        f"unknown://key:12/{SECRET}@bucket/rows",
        f"unknown://bucket/rows?X-Amz-Signature={SECRET}&b=?",
        f"unknown://{SECRET}@[bucket/rows",
        f"file:///no/such/rows?sig={SECRET}",
        Path(f"unknown://key:{SECRET}@bucket/rows"),
    ],
    ids=range(6),
)
def test_every_argument_that_takes_a_path(solo, uri):
    frame, result = labelled("regression", 50), load(STORED / "lightgbm-model-1.json")
    assert_hidden(lambda: solo.train({}, uri, 1))
    assert_hidden(lambda: solo.train({}, lambda: uri, 1))
    assert_hidden(lambda: solo.train({}, frame, 1, valid_sets={"v": [uri]}))
    assert_hidden(lambda: solo.train({}, frame, 1, init_model=uri))
    assert_hidden(lambda: solo.train({"forcedbins_filename": uri}, frame, 1))
    for call in (load, result.save, result.predict):
        assert_hidden(lambda call=call: call(uri))


def test_a_store_that_quotes_the_secret(monkeypatch):
    class Store:
        message = f"GET 'https://account/rows?sig={SECRET}' failed"

        def fail(self, *_):
            raise OSError(self.message)

        open_input_file = open_input_stream = get_file_info = fail
        from_uri = staticmethod(lambda _uri: (store, "rows"))

    store = Store()
    assert_hidden(lambda: parquet.count_rows(store, "a.parquet"))
    assert_hidden(lambda: parquet.is_parquet(store, "a"))
    assert_hidden(lambda: csv_rows.TextFile(store, "a.csv", 1, ColumnRoles()))
    monkeypatch.setattr(fs, "FileSystem", Store)
    store.message = f"{SECRET}/x is no key"
    assert_hidden(lambda: listing._list(f"unknown://key:{SECRET}%2Fx@bucket/rows"))
