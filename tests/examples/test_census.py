from pathlib import Path

import pytest
import torch

import fusion_backend as fb
from examples import census

ADULT = Path(__file__).parents[3] / "shared" / "data" / "adult"

HEADER = ", ".join([*census.COLUMNS[:-1], "outcome"]) + "\n"
ROWS = (
    "31, Private, 1000, Masters, 14, Divorced, Sales, Unmarried, White, Female, 3100, 0, 45, Peru, >50K\n"  # noqa: E501
    "58, ?, 2000, 9th, 5, Widowed, ?, Own-child, Black, Male, 0, 120, 20, Canada, <=50K\n"
)


def read(tmp_path, content):
    path = tmp_path / "adult.data"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return census.read_people(path)


def by_line(change, text=HEADER + ROWS):
    return "".join(",".join(change(line.split(", "))) + "\n" for line in text.splitlines())


def test_a_row_is_read_by_column(tmp_path):
    first, second = read(tmp_path, ROWS)
    assert (first["age"], first["capital-gain"], first["occupation"]) == (31, 3100, "sales")
    assert (second["capital-loss"], second["workclass"]) == (120, "?")
    assert (first["income"], second["income"]) == (1, 0)


FORMS = {
    "header": HEADER + ROWS,
    "uci test file": "|1x3 Cross validator\n" + ROWS.replace("K\n", "K.\n") + "\n",
    "windows": (HEADER + ROWS).replace("\n", "\r\n").encode("utf-8-sig"),
    "utf-16 with tabs": (HEADER + ROWS).replace(", ", "\t").encode("utf-16"),
    "semicolons": ROWS.replace(", ", ";"),
    "dotted names": HEADER.replace("-", ".").upper() + ROWS,
    "empty for missing": ROWS.replace("?", ""),
    "quoted": by_line(lambda cells: [f'"{cell}"' for cell in cells]),
    "reordered": by_line(reversed),
    "extra columns": by_line(lambda cells: ["", *cells, "note"]),
}


@pytest.mark.parametrize("form", FORMS)
def test_other_forms_of_a_file_give_the_same_people(tmp_path, form):
    assert read(tmp_path, FORMS[form]) == read(tmp_path, ROWS)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (ROWS.replace("58", "old"), "line 2: age is 'old'"),
        (ROWS.replace("58", "#REF!"), "line 2: age is '#ref!'"),
        (ROWS.replace("58", "inf"), "line 2: age is 'inf'"),
        (ROWS.replace("58", "1e300"), "line 2: age is '1e300'"),
        (ROWS.replace("3100", "3.100"), "line 1: capital-gain is '3.100'"),
        (ROWS.replace("3100", "3,100"), "line 1: expected 15 columns, found 16"),
        (ROWS.replace(">50K", "yes"), "line 1: income is 'yes'"),
        (HEADER.replace("race", "group") + ROWS, "one column named 'race'"),
        (HEADER.replace("outcome", "a, b") + ROWS, "name it 'income'"),
        (HEADER, "needs rows of both incomes"),
        (b"PK\x03\x04\x00\xff", "line 1: expected 15 columns"),
    ],
)
def test_a_bad_file_is_refused_with_its_cause(tmp_path, content, message):
    with pytest.raises(census.DataError, match=message):
        read(tmp_path, content)


def test_a_missing_file_ends_the_script_with_a_message(tmp_path):
    with pytest.raises(SystemExit, match=r"cannot read .*adult\.data"):
        census.main([str(tmp_path)])


def test_an_unseen_value_gets_id_zero(tmp_path):
    first, second = read(tmp_path, ROWS)
    rows, _ = census.Encoder([first, second], least_count=1)([second | {"workclass": "new"}])
    assert rows[0, :2].tolist() == [0, 2]


def test_auc_counts_a_tie_as_half():
    scores, labels = torch.tensor([0.1, 0.5, 0.5, 0.9]), torch.tensor([0, 0, 1, 1])
    assert census.auc(scores, labels) == 3.5 / 4


def test_the_script_trains_fuses_and_reports(tmp_path, capsys):
    for name in ("adult.data", "adult.test"):
        (tmp_path / name).write_text(ROWS * 300)
    census.main([str(tmp_path)])
    report = {line.split()[0]: line.split() for line in capsys.readouterr().out.splitlines()}
    assert report["eager"][1] == report["fused"][1] == "1.0000"
    assert float(report["largest"][-1]) < 1e-5
    assert report["ops"][-1] == "0"


@pytest.mark.slow
@pytest.mark.skipif(not ADULT.is_dir(), reason="the UCI Adult files are not beside the checkout")
def test_the_fused_model_is_as_good_as_eager_on_the_test_rows():
    model, rows, labels = census.train_on(ADULT)
    fast = fb.optimize(model, rows[:8])
    assert len(rows) == 16281
    torch.testing.assert_close(fast(rows), model(rows).detach(), atol=1e-5, rtol=0)
    assert census.auc(fast(rows), labels) >= 0.89
