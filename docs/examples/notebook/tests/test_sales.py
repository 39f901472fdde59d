import pandas as pd
from sales import add_totals, best_day


def test_totals_are_added_in_place():
    frame = pd.DataFrame({"price": [2.5, 4.0], "count": [2, 1]})
    add_totals(frame)
    assert frame["total"].tolist() == [5.0, 4.0]


def test_best_day(tmp_path):
    (path := tmp_path / "sales.csv").write_text("day,price,count\n2027-01-04,2.5,2\n2027-01-05,4,3\n")
    assert best_day(path) == pd.Timestamp("2027-01-05")
