from pathlib import Path

import pytest

from bench import accuracy

DATA = Path(__file__).parents[3] / "shared" / "data"


def test_spearman_gives_equal_values_the_mean_of_their_ranks():
    assert accuracy.spearman([1, 5, 9, 100], [0.1, 0.2, 0.3, 0.4]) == pytest.approx(1)
    assert accuracy.spearman([1, 2, 2, 3], [1, 2, 3, 4]) == pytest.approx(0.9**0.5)


@pytest.mark.slow
@pytest.mark.skipif(not (DATA / "adult").is_dir(), reason="the UCI Adult files are absent")
def test_low_precision_keeps_the_census_models_auc():
    scores = accuracy.scores("adult", DATA)
    for precision in ("bfloat16", "float16"):
        assert abs(scores[precision] - scores["float32"]) < 0.001
    assert abs(scores["int8"] - scores["float32"]) < 0.002
