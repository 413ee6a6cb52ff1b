"""The example runs natively, from retrieval through ranking to an update."""

from examples import recommender
from tests.helpers import needs_onednn


@needs_onednn
def test_the_update_shows_and_the_answers_are_eagers(capsys, monkeypatch):
    models, optimized = [], recommender.optimized
    monkeypatch.setattr(recommender, "optimized", lambda *x: models.extend(optimized(*x)) or models)
    recommender.main()
    assert "was a candidate: False. It is one now: True" in capsys.readouterr().out
    retrieval, ranking = (model.report() for model in models)
    assert retrieval.torch_ops == ranking.torch_ops == []
    assert any("linear_topk" in x.kernel for x in retrieval.kernels)
