"""The same HTTP routes from the replicas of a Ray Serve deployment. See examples/ray_serve.yaml."""

import asyncio
import logging
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

from ray import serve

from fusion_backend import config
from fusion_backend.errors import FusionError, OptionError, suggest
from fusion_backend.serving.asgi import App, Receive, Send
from fusion_backend.serving.files import POLL_SECONDS, Files, Snapshot
from fusion_backend.serving.metrics import Counters
from fusion_backend.serving.model import load
from fusion_backend.serving.refusal import log
from fusion_backend.serving.service import Service
from fusion_backend.serving.settings import Settings, read_token

_SETTINGS = (
    "max_batch",
    "max_batch_tokens",
    "max_queue",
    "timeout",
    "max_body_mb",
    "assume_independent_rows",
)
_OPTIONS = tuple(setting.name for setting in config.SETTINGS if setting.is_option)


def build(arguments: Mapping[str, Any]) -> Any:
    """The application, from a config's `args`: `path`, and flags of `fusion-backend serve`."""
    known = ("path", "token_file", *_SETTINGS, *_OPTIONS)
    for name in arguments:
        if name not in known:
            raise OptionError(f"unknown argument {name!r}. {suggest(name, known)}")
    if "path" not in arguments:
        raise OptionError("the argument 'path' must name a model's file or a folder, on every node")
    settings = Settings(**_some(arguments, _SETTINGS))
    # Ray lets 5 requests into a replica by default, which would be the size of every batch.
    deployment = serve.deployment(name="fusion", max_ongoing_requests=settings.max_queue)
    return deployment(serve.ingress(_Routes())(_Replica)).bind(dict(arguments))


def _some(arguments: Mapping[str, Any], names: tuple[str, ...]) -> dict[str, Any]:
    return {name: arguments[name] for name in names if name in arguments}


class _Routes:
    """Ray wants the app before there is a replica, and pickles it. This finds the replica's."""

    async def __call__(self, scope: dict[str, Any], receive: Receive, send: Send) -> None:
        if scope["type"] == "http":
            replica: Any = serve.get_replica_context().servable_object
            path = scope["path"].removeprefix(scope.get("root_path", ""))
            await replica.routes({**scope, "path": path}, receive, send)


class _Replica:
    """Ray sends it no request until its constructor, which loads and warms, has returned."""

    async def __init__(self, arguments: Mapping[str, Any]) -> None:  # type: ignore[misc]
        logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
        log.setLevel(logging.INFO)
        token = read_token(Path(arguments["token_file"])) if "token_file" in arguments else None
        settings = Settings(**_some(arguments, _SETTINGS), token=token)
        self._loader = partial(load, settings=settings, options=_some(arguments, _OPTIONS))
        self._service, self._files = Service(settings), Files(Path(arguments["path"]))
        for name, path in self._files.at_start.items():
            await self._load(name, path)
        self._service.is_ready = True
        self.routes = App(self._service)
        self._watcher = asyncio.create_task(self._watch())

    async def _load(self, name: str, path: Path) -> None:
        counters = self._service.counters.setdefault(name, Counters())
        try:
            snapshot = await asyncio.to_thread(Snapshot.take, name, path)
            model = await self._service.load(snapshot, self._loader)
        except FusionError:
            counters.count_load(succeeded=False)
            raise
        counters.count_load(succeeded=True)
        log.info("model %r: %s", name, model.summary)

    async def _watch(self) -> None:
        while True:
            await asyncio.sleep(POLL_SECONDS)
            for name, path in await asyncio.to_thread(list, self._files.changes()):
                if path is None:
                    self._service.remove(name)
                    continue
                try:
                    await self._load(name, path)
                except FusionError as error:
                    log.error("model %r stays as it was: %s", name, error)
