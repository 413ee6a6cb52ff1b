"""The models that one process serves, and what both transports say of them."""

import asyncio
import ctypes
import gc
import hmac
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from importlib import metadata
from typing import Any

from fusion_backend.errors import FusionError
from fusion_backend.serving import metrics
from fusion_backend.serving.batching import Batcher
from fusion_backend.serving.exchange import Budget, Exchange
from fusion_backend.serving.files import POLL_SECONDS, Snapshot
from fusion_backend.serving.lanes import Scheduler
from fusion_backend.serving.metrics import UNNAMED, Counters
from fusion_backend.serving.model import Loader, Model
from fusion_backend.serving.refusal import Refusal, quote
from fusion_backend.serving.settings import Settings
from fusion_backend.serving.tensors import describe

VERSION = "1"  # of every model: a file has one version at a time, and its checksum tells which
_SWEEP_SECONDS = 1.0  # by when a replaced model has, as a rule, answered its last request


class Service:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.is_ready = False  # whoever installs the models says when all are there
        self.is_draining = False
        self.batchers: dict[str, Batcher] = {}
        self.counters = {UNNAMED: Counters()}  # by model, also of those that are yet to load
        self.budget = Budget(settings.max_memory)
        self._scheduler = Scheduler()
        self._follower: asyncio.Task[None] | None = None
        self._token = settings.token.encode() if settings.token else None

    @property
    def unnamed(self) -> Counters:
        return self.counters[UNNAMED]

    def begin(self, has_left: Callable[[], bool] | None = None) -> Exchange:
        """A transport that cancels the task of a client that has left needs no `has_left`."""
        return Exchange(self.budget, self.unnamed, self.settings.timeout, has_left or _stays)

    def install(self, name: str, model: Model) -> None:
        """Serve `model` from now on. One that it replaces still answers the requests it has."""
        counters = self.counters.setdefault(name, Counters())
        self.batchers[name] = Batcher(model, self.settings, counters, self._scheduler)

    async def load(self, snapshot: Snapshot, loader: Loader) -> Model:
        """Load while the old model serves, and then install. A FusionError changes nothing."""
        loop = asyncio.get_running_loop()
        # On a thread that ends with the load, and takes its team of OpenMP threads with it.
        thread = ThreadPoolExecutor(1, "fusion-load")
        try:
            model = await loop.run_in_executor(thread, loader, snapshot)
        except Exception as error:
            path, text = (
                str(snapshot.path),
                str(error) if isinstance(error, FusionError) else repr(error),
            )
            raise FusionError(text if path in text else f"{path}: {text}") from None
        finally:
            thread.shutdown(wait=False)
            loop.call_later(_SWEEP_SECONDS, _sweep)
        self.install(snapshot.name, model)
        self._count_deltas(snapshot.name)
        self._follower = self._follower or asyncio.create_task(self._follow_deltas())
        return model

    async def _follow_deltas(self) -> None:
        while True:
            await asyncio.sleep(POLL_SECONDS)
            thread = ThreadPoolExecutor(1, "fusion-delta")  # which ends, as that of a load does
            for name in list(self.batchers):
                await self._catch_up(name, thread)
            thread.shutdown(wait=False)

    async def _catch_up(self, name: str, thread: ThreadPoolExecutor) -> None:
        if name in self.batchers and (deltas := self.batchers[name].model.deltas):
            await asyncio.get_running_loop().run_in_executor(thread, deltas.catch_up)
            self._count_deltas(name)

    def _count_deltas(self, name: str) -> None:
        if name in self.batchers and (deltas := self.batchers[name].model.deltas):
            self.counters[name].count_deltas(deltas.results, deltas.sequence)
            deltas.results.clear()

    def remove(self, name: str) -> None:
        self.batchers.pop(name, None)
        self.counters.pop(name, None)
        asyncio.get_running_loop().call_later(_SWEEP_SECONDS, _sweep)

    def find(self, name: str, version: str = "") -> Batcher:
        if (batcher := self.batchers.get(name)) is None:
            if name and name in self.counters and not self.is_ready:
                raise Refusal(503, f"model {name!r} is not loaded yet")
            known = ", ".join(map(repr, sorted(self.batchers))) or "none"
            raise Refusal(404, f"no model is named {quote(name)}. The server has: {known}")
        if version not in ("", VERSION):
            raise Refusal(404, f"model {name!r} has only version {VERSION}, not {quote(version)}")
        return batcher

    def authorize(self, header: bytes) -> None:
        if self._token is None:
            return
        scheme, _, token = header.partition(b" ")
        if scheme.lower() != b"bearer" or not hmac.compare_digest(token.strip(), self._token):
            raise Refusal(401, "the request needs the server's token: Authorization: Bearer TOKEN")

    def takes_requests(self, name: str | None = None, version: str = "") -> bool:
        """The readiness of the server, or of one model."""
        if name is None:
            return self.is_ready and not self.is_draining
        return name in self.batchers and version in ("", VERSION) and not self.is_draining

    def describe(self) -> dict[str, Any]:
        version = metadata.version("fusion-backend")
        extensions = ["binary_tensor_data", "model_configuration"]
        return {"name": "fusion-backend", "version": version, "extensions": extensions}

    def describe_model(self, name: str, version: str = "") -> dict[str, Any]:
        signature = self.find(name, version).model.signature
        return {
            "name": name,
            "versions": [VERSION],
            "platform": "fusion_backend",
            "inputs": [describe(spec) for spec in signature.inputs],
            "outputs": [describe(spec) for spec in signature.outputs],
        }

    def describe_config(self, name: str, version: str = "") -> dict[str, Any]:
        """Triton's form, in which a model that batches leaves the batch out of its shapes."""
        batcher, described = self.find(name, version), self.describe_model(name, version)
        has_batch = batcher.model.why_unbatched is None and all(
            tensor["shape"][:1] == [-1] for tensor in (*described["inputs"], *described["outputs"])
        )
        has_batch = has_batch and not batcher.model.layout.bags

        def configured(tensor: dict[str, Any]) -> dict[str, Any]:
            data_type = "TYPE_" + tensor["datatype"].replace("BYTES", "STRING")
            dims = tensor["shape"][has_batch:]
            return {"name": tensor["name"], "data_type": data_type, "dims": dims}

        return {
            "name": name,
            "platform": described["platform"],
            "max_batch_size": min(batcher.model.most_rows, 2**31 - 1) if has_batch else 0,
            "input": [*map(configured, described["inputs"])],
            "output": [*map(configured, described["outputs"])],
        }

    def render_metrics(self) -> bytes:
        labels = {name: batcher.model.labels for name, batcher in self.batchers.items()}
        models = [(name, labels.get(name), counters) for name, counters in self.counters.items()]
        return metrics.render(models, self.settings.timeout)


def _stays() -> bool:
    return False


def _sweep() -> None:
    """Give an old model's memory back: it lies in cycles, and then in malloc's free lists."""
    gc.collect()
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)
