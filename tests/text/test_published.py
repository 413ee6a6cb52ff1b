"""Models of the hub by their names, behind a real server, against their own libraries."""

import json
import os
from pathlib import Path

import numpy as np
import pytest

from tests.serving.tools import Server
from tests.text.tools import TEXTS

XQUAD = Path(os.environ.get("FUSION_TEST_XQUAD", Path(__file__).parents[3] / "shared/data/xquad"))

pytestmark = [
    pytest.mark.slow,
    pytest.mark.timeout(900),
    pytest.mark.skipif(
        not (os.environ.get("FUSION_TEST_PRETRAINED") and XQUAD.exists()),
        reason="needs FUSION_TEST_PRETRAINED, and XQuAD in FUSION_TEST_XQUAD",
    ),
]


@pytest.fixture(scope="module")
def paragraphs():
    """A question and its passage: the longest few, and some of every length."""
    articles = json.loads((XQUAD / "xquad.en.json").read_text(encoding="utf-8"))["data"]
    pairs = [(x["qas"][0]["question"], x["context"]) for a in articles for x in a["paragraphs"]]
    return sorted(pairs, key=lambda pair: -len(pair[1]))[::12]


def within(ours, wanted):
    print(f"\nlargest error: {np.abs(np.float32(ours) - wanted).max():.1e}")
    np.testing.assert_allclose(ours, wanted, rtol=0, atol=1e-4)


@pytest.mark.parametrize(
    ("name", "pooling"),
    [
        ("all-MiniLM-L6-v2", None),
        ("all-MiniLM-L6-v2", "cls"),
        ("all-MiniLM-L6-v2", "lasttoken"),
        ("paraphrase-multilingual-MiniLM-L12-v2", None),
        ("all-mpnet-base-v2", None),
    ],
)
def test_both_clients_get_the_vectors_of_encode(paragraphs, tmp_path, name, pooling):
    import huggingface_hub
    import openai
    import sentence_transformers as st

    model = st.SentenceTransformer(name := f"sentence-transformers/{name}")
    if pooling:
        model[1].pooling_mode = pooling
        model.save(name := str(tmp_path), create_model_card=False)
    texts = [
        *TEXTS,
        "مرحبا بالعالم",
        "👩‍👩‍👧",
        *(text for pair in paragraphs[::3] for text in pair),
    ]
    with Server(name) as server:
        client = openai.OpenAI(base_url=f"http://{server.url}/v1", api_key="none")
        ours = [x.embedding for x in client.embeddings.create(model=name, input=texts).data]
        hub = huggingface_hub.InferenceClient(f"http://{server.url}", token="none")
        within([ours, hub.feature_extraction(texts)], [model.encode(texts)] * 2)


def test_rerank_gives_the_scores_of_predict(paragraphs):
    import sentence_transformers as st

    model = st.CrossEncoder(name := "cross-encoder/ms-marco-MiniLM-L6-v2")
    passages = [*TEXTS, *(passage for _, passage in paragraphs)]
    with Server(name) as server:
        for query, _ in paragraphs[:3]:
            ranks = json.loads(server.fetch("/rerank", {"query": query, "texts": passages})[1])
            ours = [rank["score"] for rank in sorted(ranks, key=lambda rank: rank["index"])]
            within(ours, model.predict([(query, passage) for passage in passages]))


def test_predict_gives_the_labels_of_the_pipeline(paragraphs):
    import transformers

    name = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    texts = [*TEXTS, *paragraphs[0]]
    wanted = transformers.pipeline("text-classification", name)(texts, truncation=True)
    with Server(name) as server:
        ours = json.loads(server.fetch("/predict", {"inputs": [[text] for text in texts]})[1])
    assert [labels[0]["label"] for labels in ours] == [best["label"] for best in wanted]
    within([labels[0]["score"] for labels in ours], [best["score"] for best in wanted])
