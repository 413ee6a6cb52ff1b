"""The routes with no socket, so that a test decides what arrives together."""

import asyncio
import json
from dataclasses import dataclass

from fusion_backend.calling.shapes import TensorSpec
from fusion_backend.graph import Dim
from fusion_backend.serving.asgi import HAS_LEFT, App
from fusion_backend.serving.model import Model
from fusion_backend.serving.service import Service
from fusion_backend.serving.settings import Settings
from fusion_backend.serving.tensors import Signature
from tests.serving.tools import sample

INFER = "/v2/models/m/infer"


def stub(run=list, dtype="float32"):
    """A model from `x` to `y`, both of two free sizes, that may be batched. It echoes."""
    x, y = (TensorSpec(name, dtype, (Dim("d0"), Dim("d1"))) for name in "xy")
    return Model(run, Signature([x], [y]), why_unbatched=None)


@dataclass
class Reply:
    status: int
    headers: dict
    body: bytes

    @property
    def json(self):
        return json.loads(
            self.body[: int(self.headers.get(b"inference-header-content-length", 1e9))]
        )


class Routes:
    """Of one model, named m."""

    def __init__(self, model, **settings):
        self.service = Service(Settings(**settings))
        self.service.install("m", model)
        self.service.is_ready = True
        self._app = App(self.service)

    async def send(self, body=None, path=INFER, has_left=None, **headers):
        """`body` is a document, bytes, or an async iterator of parts. With none, this is a GET."""
        sent = []

        async def receive():
            if hasattr(body, "__anext__"):
                part = await anext(body, b"")
                return {"type": "http.request", "body": part, "more_body": bool(part)}
            data = body if isinstance(body, bytes) else json.dumps(body).encode()
            return {"type": "http.request", "body": data}

        async def keep(message):
            sent.append(message)

        pairs = [(k.replace("_", "-").encode(), str(v).encode()) for k, v in headers.items()]
        method = "GET" if body is None else "POST"
        scope = {"type": "http", "method": method, "path": path, "headers": pairs}
        await self._app(scope | {"state": {HAS_LEFT: has_left}}, receive, keep)
        whole = b"".join(message["body"] for message in sent[1:])
        return Reply(sent[0]["status"], dict(sent[0]["headers"]), whole)

    def __call__(self, *args, **kwargs):
        return asyncio.run(self.send(*args, **kwargs))

    def together(self, bodies):
        async def send_all():
            return await asyncio.gather(*map(self.send, bodies))

        return asyncio.run(send_all())

    def metric(self, name, **labels):
        return sample(self.service.render_metrics().decode(), f"fusion_{name}", **labels).value
