"""The README and docs/: the code runs, the links lead somewhere, and nothing is left out."""

import inspect
import json
import re
import shlex
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

import fusion_backend as fb
from fusion_backend.cli import main
from fusion_backend.serving.model import adapt
from fusion_backend.text.names import is_text_model
from tests.serving.in_process import Routes
from tests.serving.tools import first_output
from tests.text.tools import toy

ROOT = Path(__file__).parents[1]
README, DOCS = ROOT / "README.md", sorted(ROOT.glob("docs/*.md"))
PAGES = [README, *DOCS, *ROOT.glob("examples/*/README.md")]
FENCE = re.compile(r"^```(\w*)\n(.*?)^```", re.DOTALL | re.MULTILINE)


def name_of(page):
    return str(page.relative_to(ROOT))


def blocks(page, *languages):
    """Each with blank lines before it, so that a traceback has the page's line numbers."""
    text = page.read_text(encoding="utf-8")
    found = (block for block in FENCE.finditer(text) if block[1] in languages)
    return ["\n" * text.count("\n", 0, block.start(2)) + block[2] for block in found]


def prose(page):
    return FENCE.sub("", page.read_text(encoding="utf-8"))


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(32, 32), nn.ReLU(), nn.Linear(32, 32))

    def forward(self, x):
        return self.layers(x)


@pytest.fixture
def small_hub(monkeypatch):
    """Whatever a page downloads is a small model of texts."""
    real = fb.optimize

    def optimize(model, *args, **kwargs):
        return toy("embed") if is_text_model(model) else real(model, *args, **kwargs)

    monkeypatch.setattr(fb, "optimize", optimize)


@pytest.mark.usefixtures("small_hub")
@pytest.mark.parametrize("page", [x for x in PAGES if blocks(x, "python", "py")], ids=name_of)
def test_python_blocks_run(page, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    model, x = Model().eval(), torch.randn(8, 32)
    names = {"fb": fb, "torch": torch, "model": model, "example_inputs": (x,)}
    for block in blocks(page, "python", "py"):
        exec(compile(block, page, "exec"), names)
    if "fast" in names:
        with torch.no_grad():  # within the error of int8, which some pages end in
            torch.testing.assert_close(names["fast"](x), model(x), rtol=0, atol=0.05)


def test_quick_start_answers_its_request(monkeypatch, tmp_path):
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    (script,) = (block for block in blocks(README, "sh") if "/infer" in block)
    optimize, serve, curl = (
        shlex.split(command, comments=True)
        for command in re.split(r"\n(?=\w)", script.strip())[-3:]
    )
    with pytest.raises(SystemExit, match=r"^0$"):
        main(optimize[1:])
    file, request = Path(serve[2]), json.loads(curl[-1])
    assert curl[1] == f"localhost:8000/v2/models/{file.stem}/infer"

    answer = Routes(adapt(fb.load(file)))(request).json
    model, _ = sys.modules.pop("ranker").build()
    expected = model(**{x["name"]: torch.tensor(x["data"]) for x in request["inputs"]})["score"]
    assert first_output(answer) == pytest.approx(expected.detach().numpy(), abs=1e-6)


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_relative_links_resolve(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose(page)):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", prose(target), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", x.lower()).replace(" ", "-") for x in headings]


def test_readme_lists_every_page():
    assert [page.name for page in DOCS if f"](docs/{page.name}) |" not in prose(README)] == []


def test_api_page_has_every_public_name_and_parameter():
    page = prose(ROOT / "docs/api.md")
    modules = (fb, fb.amp, fb.quantization, fb.plugin, fb.testing)
    public = {name: getattr(module, name) for module in modules for name in module.__all__}
    members = [
        member
        for owner in public.values()
        if inspect.isclass(owner)
        for member in {**inspect.get_annotations(owner), **vars(owner)}.items()
    ]
    for name, value in (*public.items(), *members):
        if name.startswith("_"):
            continue
        assert re.search(rf"[`.( ]{name}[`.(,=]", page), name
        if inspect.isfunction(value) and f"`{name}(...)`" not in page:
            listed = [
                re.findall(r"(?:^|, )\**(\w+)", x) for x in re.findall(rf"`{name}\((.*?)\)`", page)
            ]
            assert [x for x in inspect.signature(value).parameters if x != "self"] in listed, name
