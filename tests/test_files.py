"""CSV dialects parse to the same table, and ambiguous or malformed files raise an error that names the cause."""

import pandas as pd
import pytest

import taskzoo as tz
from taskzoo.cli.files import read_table

CANONICAL_CSV = "shop,sales,price,promo\n007,1200.5,2.5,yes\n7,-3,0.25,no\n"
EXPECTED = {"shop": ["007", "7"], "sales": [1200.5, -3], "price": [2.5, 0.25], "promo": ["yes", "no"]}


@pytest.fixture
def read_csv(tmp_path):
    def read_csv(content, columns=("sales", "price", "promo"), **options):
        path = tmp_path / "table.csv"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return read_table(path, "shop", columns, **options)

    return read_csv


@pytest.mark.parametrize(
    "text",
    [
        CANONICAL_CSV,
        "\ufeff" + CANONICAL_CSV.replace("\n", "\r\n"),
        CANONICAL_CSV.replace("\n", "\r"),
        CANONICAL_CSV.replace(",", ";").replace(".", ","),
        CANONICAL_CSV.replace(",", ";").replace(".", ",").replace("1200", "1.200"),
        CANONICAL_CSV.replace(",", "\t"),
        CANONICAL_CSV.replace(",", " , "),
        CANONICAL_CSV.replace("1200.5", '"1,200.5"').replace("-3", "\u22123"),
        CANONICAL_CSV.replace("\n", ",\n"),
        CANONICAL_CSV.replace("yes\n", "yes\n\n,,,\n  \n") + ",,,",
        'Sales of "one" shop, 2024\n,,,\n' + CANONICAL_CSV,
        "sep=;\n" + CANONICAL_CSV.replace(",", ";"),
    ],
)
def test_dialects_parse_to_the_same_table(read_csv, text):
    assert read_csv(text).frame.to_dict("list") == EXPECTED


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "is empty"),
        (CANONICAL_CSV.replace("price", "Price"), "no column 'price'. Did you mean 'Price'"),
        (CANONICAL_CSV.replace("promo", "promo,price"), "2 columns named 'price'"),
        (CANONICAL_CSV.replace("2.5", "2,5"), "Line 2 of table.csv has 5 cell"),
        (CANONICAL_CSV + "Source: till rolls\n", "Line 4 of table.csv has 1 cell"),
        (CANONICAL_CSV + "Total,1197.5,2.75,\n", "Delete the line if it sums"),
        (CANONICAL_CSV + CANONICAL_CSV, "'sales' in line 4 is not one"),
        (CANONICAL_CSV.replace("yes", '"yes'), "unbalanced quotes"),
        (
            CANONICAL_CSV.replace("2.5", "$2.5").replace("0.25", "$0.25"),
            r"'price' seems to hold numbers.*'\$2.5' in line 2",
        ),
        (CANONICAL_CSV.replace("0.25", "none"), "'none' in line 3"),
        (CANONICAL_CSV.replace("yes", "01/02/2024"), "dates as 2024-01-31"),
        (CANONICAL_CSV.replace("no", "NA"), "'NA' in line 3. Empty the cell"),
        (CANONICAL_CSV.replace("0.25", '"0,25"'), "mix decimal points"),
        ("shop;sales;price;promo\na;1,200;2;yes\n", "decimals or thousands"),
        ("shop;sales;price;promo\na;1.200;2;yes\n", "decimals or thousands"),
        (CANONICAL_CSV.replace("no", "né").encode("cp1252"), "--encoding"),
    ],
)
def test_ambiguous_or_malformed_files_raise_with_the_cause(read_csv, text, message):
    with pytest.raises(tz.DataError, match=message):
        read_csv(text)


def test_options_resolve_ambiguous_files(read_csv):
    text = "shop;sales;kind\nNA;1,200;3+\né;2;0\n".encode("cp1252")
    options = {"categorical": ["shop", "kind"], "encoding": "cp1252"}
    for mark, sales in {",": 1.2, ".": 1200}.items():
        frame = read_csv(text, ["sales", "kind"], decimal=mark, **options).frame
        assert frame.to_dict("list") == {"shop": ["NA", "é"], "sales": [sales, 2], "kind": ["3+", "0"]}


def test_column_types_line_numbers_and_skipped_lines_are_reported(read_csv):
    table = read_csv(
        "Title\nshop,open,day,sales\n10,TRUE,2024-01-31,NA\n\n9,false,2024-02-01,1e3\n", ["open", "day", "sales"]
    )
    assert table.notes == ("Skipped 1 line(s) above the header of table.csv.",)
    assert table.frame.index.tolist() == [3, 5]
    assert table.frame.loc[5].tolist() == [9, False, pd.Timestamp("2024-02-01", tz="UTC"), 1000]
    assert pd.isna(table.frame.loc[3, "sales"])


def test_labels_are_unicode_normalized(read_csv):
    assert read_csv("shop\nCaf\u00e9 A\nCafe\u0301\u00a0A\n", []).frame["shop"].nunique() == 1


def test_labels_are_converted_to_the_type_of_known_labels(read_csv):
    days = pd.date_range("2024-01-01", periods=2)
    for known, text, expected in [
        (["007", "7"], "7\n8", ["7", "8"]),
        ([7, 8], "7\n8.0\n999", [7, 8, 999]),
        (days[:1], "2024-01-01\n2024-01-02", list(days)),
    ]:
        table = read_csv(f"shop\n{text}\n", [], known_labels={"shop": known})
        assert table.frame["shop"].tolist() == expected
