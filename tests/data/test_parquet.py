"""A Parquet manifest's index, types and partitions reach the output."""

from pathlib import Path

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from prefill_pool.data.cells import TEXT
from prefill_pool.data.sinks.parquet import write_parquet
from tests.support.jobs import find

PHOTOS = ["a.png", "b.png", "c.png"]


@pytest.fixture(autouse=True)
def in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def answered(*names):
    sources = find(names)
    write_parquet(sources.columns | {"answer": TEXT}, (it.cells | {"answer": "y"} for it in sources), Path("out"))
    return pd.read_parquet("out")


@pytest.mark.parametrize(
    "index",
    [
        pd.RangeIndex(3),
        pd.RangeIndex(101, 104, name="sku"),
        pd.RangeIndex(9, 0, -3),
        pd.RangeIndex(3, name="photo"),
        pd.Index([7, 1, 4]),
        pd.Index(["007", "x", "y"], name="sku"),
        pd.date_range("2024-01-01", periods=3, tz="Asia/Tokyo", unit="ns", name="taken")._with_freq(None),
        pd.MultiIndex.from_arrays([["b", "b", "a"], [1, 2, 1]], names=["shop", None]),
    ],
    ids=range(8),
)
def test_a_data_frame_comes_back_with_its_index_and_types(index):
    columns = {
        "photo": PHOTOS,
        "id": pd.array([2**53 + 1, None, 1], "Int64"),
        "sold": pd.array([True, None, False], "boolean"),
        "size": pd.Categorical(["L", None, "S"], ["S", "M", "L"], ordered=True),
        "month": pd.period_range("2024-01", periods=3, freq="M").array,
    }
    (frame := pd.DataFrame(columns, index)).attrs = {"shop": "north"}
    frame.to_parquet("m.parquet")
    pd.testing.assert_frame_equal(output := answered("m.parquet"), frame.assign(answer="y"))
    assert output.attrs == frame.attrs


def test_each_manifest_gives_its_own_ids():
    frame = pd.DataFrame({"photo": PHOTOS}, pd.RangeIndex(101, 104, name="sku"))
    frame[:1].to_parquet("1.parquet")
    frame[1:].to_parquet("2.parquet")
    pd.testing.assert_frame_equal(answered("1.parquet", "2.parquet"), frame.assign(answer="y"))


@pytest.mark.parametrize("folder", ["m.parquet", "data"])
def test_a_partitioned_table_keeps_its_partitions_whole_and_in_parts(folder):
    rows = {"photo": PHOTOS, "split": ["a/b é", "train", None], "shop": ["007", "007", "8"]}
    pq.write_to_dataset(table := pa.table(rows), folder, ["shop", "split"])
    parts = sorted(Path(folder).rglob("*.parquet"))
    assert [row.cells for row in find(parts)] == table.to_pylist()
    Path(folder, "_SUCCESS").touch()
    pq.write_table(pa.table({"photo": pa.nulls(0)}), Path(folder, "empty.parquet"))
    assert [row.cells for row in find([f"{folder}/"])] == table.to_pylist()
    assert [row.url for row in find([folder])] == [Path(it).absolute().as_uri() for it in PHOTOS]


def test_an_integer_that_parquet_cannot_hold_is_its_rows_error():
    rows = [{"count": 2**63, "error": None}, {"count": 1, "error": None}]
    write_parquet({"count": {"type": "integer"}, "error": TEXT}, rows, Path("out"))
    large, small = pq.read_table("out").to_pylist()
    assert large["count"] is None and f"count: {2**63} holds" in large["error"] and small == rows[1]
