"""The routes for texts: OpenAI's, and those of Hugging Face's text-embeddings-inference (TEI)."""

import base64
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from fusion_backend.calling.text import CLASSIFY, EMBED, RERANK, TASKS, TextSpec
from fusion_backend.errors import InputError
from fusion_backend.graph import Array
from fusion_backend.serving import texts
from fusion_backend.serving.batching import Batcher
from fusion_backend.serving.costs import AS_JSON
from fusion_backend.serving.exchange import Exchange
from fusion_backend.serving.refusal import Refusal, quote
from fusion_backend.serving.service import Service
from fusion_backend.serving.tensors import require_few_texts
from fusion_backend.text.tokens import Reading, Tokenizer

_JSON_TYPES = {str: "a string", bool: "true or false", int: "a whole number", dict: "an object"}
_OPENAI_ERRORS = {401: "authentication_error", 429: "rate_limit_error"}
_TEI_ERRORS = {429: "Overloaded", 500: "Backend", 503: "Unhealthy", 504: "Overloaded"}


@dataclass
class Request:
    """A JSON object, and the model that it is for. A field that is null is absent."""

    fields: dict[str, Any]
    name: str
    batcher: Batcher
    tokenizer: Tokenizer
    exchange: Exchange
    tokens: int = 0  # that were run

    @property
    def spec(self) -> TextSpec:
        return self.tokenizer.spec

    def get(self, key: str, kind: type, default: Any = None) -> Any:
        if (value := self.fields.get(key)) is None:
            return default
        if type(value) is not kind:
            raise InputError(f'"{key}" must be {_JSON_TYPES[kind]}, not {quote(value)}')
        return value

    def choose(self, key: str, *choices: str) -> str | None:
        if (value := self.get(key, str)) is not None and value.lower() not in choices:
            raise InputError(f'"{key}" must be {" or ".join(choices)}, not {quote(value)}')
        return None if value is None else str(value.lower())

    def listed(self, key: str) -> list[Any]:
        """A string is a list of one."""
        if type(value := self.fields.get(key)) is str:
            return [value]
        if type(value) is not list or not value:
            raise InputError(f'"{key}" must be a string or a list of some, not {quote(value)}')
        first = value[0][0] if type(value[0]) is list and value[0] else value[0]
        if type(first) is int:
            raise InputError(
                f'"{key}" holds token ids, which may be another tokenizer\'s: send the texts'
            )
        return value

    async def run(self, given: Sequence[Any]) -> Sequence[Array]:
        side = self.choose("truncation_direction", "left", "right")
        cuts_left = None if side is None else side == "left"
        reading = Reading(self.get("prompt_name", str), self.get("truncate", bool, True), cuts_left)
        require_few_texts(len(given))
        items = self.tokenizer.read_items(given)
        self.fields = {}  # or whatever else was sent would stay in memory, uncounted
        self.batcher.require_room(texts.guess_tokens(self.spec, items), len(items), self.exchange)
        tensors = await texts.tokenize(self.tokenizer, items, reading, self.exchange)
        self.tokens = len(tensors[0])
        outputs = await self.batcher.submit(tensors, self.exchange, AS_JSON, texts.nbytes(items))
        if not all(np.isfinite(output).all() for output in outputs):  # JSON would have null
            raise Refusal(500, "the model's answer holds a NaN or an infinity")
        return outputs


async def _vectors(request: Request, key: str) -> Array:
    """`dimensions` keeps the first so many. A unit vector is then scaled to be one again."""
    width = request.batcher.model.signature.outputs[0].shape[1]
    dimensions, normalize = request.get("dimensions", int, width), request.get("normalize", bool)
    if not 1 <= dimensions <= width:
        raise InputError(f'"dimensions" is {quote(dimensions)}; expected from 1 to {width}')
    (vectors,) = await request.run(request.listed(key))
    vectors = np.ascontiguousarray(vectors[:, :dimensions])
    if normalize or (request.spec.is_normalized and dimensions != width):
        vectors = vectors / np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-12)
    return vectors


async def _openai_embeddings(request: Request) -> Any:
    is_packed = request.choose("encoding_format", "float", "base64") == "base64"
    vectors = await _vectors(request, "input")
    data = [
        {
            "object": "embedding",
            "index": index,
            "embedding": base64.b64encode(vector.data).decode() if is_packed else vector,
        }
        for index, vector in enumerate(vectors)
    ]
    usage = {"prompt_tokens": request.tokens, "total_tokens": request.tokens}
    return {"object": "list", "data": data, "model": request.name, "usage": usage}


async def _embed(request: Request) -> Any:
    return await _vectors(request, "inputs")


async def _scores(request: Request, given: Sequence[Any]) -> Array:
    is_raw = request.get("raw_scores", bool, False)
    scores, logits = await request.run(given)
    return logits if is_raw else scores


async def _rerank(request: Request) -> Any:
    if (query := request.get("query", str)) is None:
        raise InputError('the request lacks "query"')
    passages, returns_text = request.listed("texts"), request.get("return_text", bool)
    require_few_texts(len(passages))
    scores = await _scores(request, [(query, passage) for passage in passages])
    return [
        {"index": index, "score": scores[index]}
        | ({"text": passages[index]} if returns_text else {})
        for index in _best_first(scores)
    ]


async def _labels(request: Request, given: Sequence[Any]) -> list[list[dict[str, Any]]]:
    labels, rows = request.spec.labels, await _scores(request, given)
    request.exchange.hold(rows.size * (256 + 2 * max(map(len, labels))))  # an object for each
    return [
        [{"score": row[index], "label": labels[index]} for index in _best_first(row)]
        for row in rows.reshape(len(given), -1)
    ]


async def _predict(request: Request) -> Any:
    """A list of strings is one text or one pair. A batch is a list of such lists."""
    given = request.listed("inputs")
    if type(given[0]) is list:
        return await _labels(request, given)
    if len(given) > 2:
        raise InputError('"inputs" is no text or pair. A batch is as in [["one"], ["two"]]')
    return (await _labels(request, [given]))[0]


async def _by_task(request: Request) -> Any:
    """Where InferenceClient posts. It expects a classifier's answer in the hub's form."""
    if request.spec.task != CLASSIFY:
        return await (_embed if request.spec.task == EMBED else _rerank)(request)
    request.fields |= request.get("parameters", dict, {})
    request.fields["raw_scores"] = request.choose("function_to_apply", "none") is not None
    if (top_k := request.get("top_k", int, len(request.spec.labels))) < 1:
        raise InputError(f'"top_k" is {quote(top_k)}; expected 1 or more')
    return [labels[:top_k] for labels in await _labels(request, request.listed("inputs"))]


def _best_first(scores: Array) -> list[int]:
    order: list[int] = np.argsort(-scores, kind="stable").tolist()
    return order


def error(path: str, refusal: Refusal) -> Any:
    """A refusal in the form of that route's owner."""
    if not path.startswith("/v1/"):
        return {"error": str(refusal), "error_type": _TEI_ERRORS.get(refusal.status, "Validation")}
    kind = "server_error" if refusal.status >= 500 else "invalid_request_error"
    kind = _OPENAI_ERRORS.get(refusal.status, kind)
    return {"error": {"message": str(refusal), "type": kind, "param": None, "code": None}}


class Route(NamedTuple):
    answer: Callable[[Request], Awaitable[Any]]
    tasks: tuple[str, ...]


ROUTES = {
    "/v1/embeddings": Route(_openai_embeddings, (EMBED,)),
    "/embed": Route(_embed, (EMBED,)),
    "/rerank": Route(_rerank, (RERANK,)),
    "/predict": Route(_predict, (CLASSIFY, RERANK)),
    "/": Route(_by_task, TASKS),
}


def find(service: Service, route: Route, name: str, fields: Any, exchange: Exchange) -> Request:
    """`name` is from the path. With none, the field "model" chooses among several that would do."""
    if type(fields) is not dict:
        raise InputError(f"the body must be a JSON object, not {quote(fields)}")
    known = _tokenizers(service)
    if not name:
        asked = fields.get("model")
        named = [x for x, each in known.items() if asked and asked in (x, each.spec.hub_name)]
        name = asked if asked in named else next(iter(named), "") or _only(service, route, asked)
    batcher = service.find(name)
    exchange.counters = batcher.counters
    if name not in known or known[name].spec.task not in route.tasks:
        work = f"is made to {known[name].spec.task}" if name in known else "takes tensors"
        raise InputError(f"model {name!r} {work}, and this route is to {' or '.join(route.tasks)}")
    return Request(fields, name, batcher, known[name], exchange)


def _only(service: Service, route: Route, asked: Any) -> str:
    known = _tokenizers(service)
    fitting = sorted(name for name in known if known[name].spec.task in route.tasks)
    if route.answer is _predict:  # a reranker serves only where there is no classifier
        fitting = [name for name in fitting if known[name].spec.task == CLASSIFY] or fitting
    if not service.is_ready:
        raise Refusal(503, "the models are not loaded yet")
    if len(fitting) == 1:
        return fitting[0]
    if not fitting:
        raise Refusal(404, f"the server has no model to {' or '.join(route.tasks)} texts")
    names = ", ".join(map(repr, fitting))
    if asked is not None:
        raise Refusal(404, f"no model is named {quote(asked)}. This route has: {names}")
    raise InputError(f'name one of {names}, as "model" or in a path that starts /models/NAME')


def _tokenizers(service: Service) -> dict[str, Tokenizer]:
    batchers = service.batchers.items()
    return {name: each.model.tokenizer for name, each in batchers if each.model.tokenizer}


def list_models(service: Service, name: str = "") -> Any:
    """In OpenAI's form: all the models of texts, or one."""
    known = _tokenizers(service)
    models = {
        each: {"id": each, "object": "model", "created": 0, "owned_by": "fusion-backend"}
        for each in sorted(known)
    }
    if not name:
        return {"object": "list", "data": list(models.values())}
    for each, model in models.items():
        if name in (each, known[each].spec.hub_name):
            return model
    raise Refusal(404, f"no model of texts is named {quote(name)}")
