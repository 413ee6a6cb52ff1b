"""The page and a notebook's figure, in a real browser."""

import shutil
from collections import OrderedDict

import pytest
import torch
from torch import nn

import fusion_backend as fb
from fusion_backend import drawing
from fusion_backend._util.text import duration
from tests.helpers import Lambda, needs_onednn

MARKUP = "</script></title><!--<img src=x onerror=alert(1)>&amp;\"'$title"
OVERFLOWING = """[...document.querySelectorAll(".folded .node")].filter((node) => {
  const body = [...node.querySelectorAll(".body")].at(-1).getBBox();
  const texts = [...node.querySelectorAll("text")].map((text) => text.getBBox());
  const meet = (a, b) => a !== b && Math.abs(a.y - b.y) < 5 && a.x < b.x && a.x + a.width > b.x;
  return texts.some((a) => a.x + a.width > body.width || texts.some((b) => meet(a, b)));
}).length"""


@pytest.fixture(scope="module")
def browser():
    if (chromium := shutil.which("chromium")) is None:
        pytest.skip("Chromium is not installed")
    from playwright.sync_api import sync_playwright

    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("LD_PRELOAD", raising=False)  # a sanitizer, under which Chromium cannot start
        with sync_playwright() as playwright:
            yield playwright.chromium.launch(executable_path=chromium)


@pytest.fixture
def show(browser, tmp_path):
    """Opens some HTML. The test fails on an error, a dialog, or a request for any other file."""
    tab, surprises = browser.new_page(viewport={"width": 1440, "height": 900}), []
    path = tmp_path / "page.html"
    for event in ("pageerror", "console", "dialog"):
        tab.on(event, lambda surprise: surprises.append(str(surprise)))
    tab.on("request", lambda x: x.url == path.as_uri() or surprises.append(x.url))

    def show(html):
        path.write_text(html, encoding="utf-8-sig")
        tab.goto(path.as_uri())
        return tab

    yield show
    tab.close()
    assert surprises == []


def page_of(fast, profile=None, title="model"):
    graph, outputs = fast.symbol._graph, fast._interface.output_names
    return drawing.page(title, graph, outputs, fast.report(), profile)


def boxes(tab, side, text=""):
    return tab.locator(f"#{side} .node:visible").filter(has_text=text)


def test_bert_folds_into_one_readable_layer_and_unfolds_whole(show, bert):
    fast, inputs, layers = bert
    profile = fast.profile(*inputs)
    tab = show(page_of(fast, profile))
    assert tab.locator(".count:visible").all_text_contents() == 2 * [
        f"\N{MULTIPLICATION SIGN}{layers}"
    ]
    assert boxes(tab, "after").count() < 20
    assert boxes(tab, "before").count() < 40
    assert tab.evaluate(OVERFLOWING) == 0
    assert tab.locator("#after .major").first.bounding_box()["height"] >= 11
    assert duration(profile.seconds) in tab.inner_text("#figures")

    boxes(tab, "after", "+ gelu").click()
    assert boxes(tab, "before").and_(tab.locator(".related")).count() == 2
    tab.select_option("#details select", index=2)
    step = next(x for x in profile.steps if x.module_path.endswith("layer.2.intermediate.dense"))
    assert all(text in tab.inner_text("#details") for text in (step.module_path, step.kernel))

    tab.uncheck("#fold")
    assert boxes(tab, "after").count() == len(fast.symbol.nodes) + 3
    tab.fill("#search", "layer.1.intermediate")
    assert tab.locator("#after .unfolded .node:not(.dimmed)").count() == 1


@needs_onednn
def test_a_click_gives_a_nodes_reasons_and_a_group_has_one_colour(show):
    def forward(x, first, second):
        y = second(first(x).relu())
        return y.relu() + y.lgamma()

    fast = fb.optimize(Lambda(forward, nn.Linear(4, 4), nn.Linear(4, 3)), torch.ones(2, 4))
    tab, report = show(page_of(fast)), fast.report()
    boxes(tab, "after", "lgamma").click()
    assert report.torch_ops[-1].reason in tab.inner_text("#details")
    boxes(tab, "before").filter(has=tab.locator(".declined")).first.click()
    assert "has 2 readers" in tab.inner_text("#details")

    def colour(side, text):
        body = boxes(tab, side, text).first.locator(".body")
        return body.evaluate("(body) => getComputedStyle(body).fill")

    assert colour("before", "linear") == colour("before", "relu") == colour("after", "+ relu")
    assert colour("before", "linear") != colour("before", "lgamma")


@pytest.mark.parametrize(("precision", "label"), [("bfloat16", "bf16"), ("int8", "int8")])
@needs_onednn
def test_each_node_shows_its_own_precision(show, precision, label):
    model = nn.Sequential(nn.Linear(256, 256), nn.ReLU(), nn.Linear(256, 256)).eval()
    fast = fb.optimize(model, torch.ones(2, 256), precision=precision, exclude=["2"])
    layers = boxes(show(page_of(fast)), "after", "fully_connected")
    assert [x.split()[0] for x in layers.locator(".minor").all_text_contents()] == [label, "f32"]


def test_names_stay_text_in_the_page_and_in_a_notebook(show):
    layers = nn.Sequential(OrderedDict({MARKUP: nn.Linear(4, 4)}))
    model = Lambda(lambda x, layers: {MARKUP: layers(x[MARKUP])}, layers)
    fast = fb.optimize(model, {MARKUP: torch.ones(2, 4)})
    tab = show(page_of(fast, title=MARKUP + "\udcff"))
    boxes(tab, "after", "fully_connected").click()
    assert tab.inner_text("h1") == MARKUP + "?"
    assert f"part_0.{MARKUP}" in tab.inner_text("#details")
    assert tab.locator("img").count() == 0

    tab = show(fast.symbol._repr_html_())
    assert tab.locator("img, script").count() == 0
    assert sum(MARKUP in text for text in tab.locator(".node title").all_text_contents()) == 3


def test_a_graph_with_no_node(show):
    tab = show(page_of(fb.optimize(lambda x: x, torch.ones(2))))
    assert boxes(tab, "after").count() == 2
    assert "0 → 0" in tab.inner_text("#figures")
