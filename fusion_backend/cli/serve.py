"""The `serve` command. What needs the `serve` extra is imported when it runs."""

import contextlib
import logging
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated, Any

import typer

from fusion_backend import config
from fusion_backend.cli.building import built
from fusion_backend.cli.flags import TrustRemoteCode, with_options
from fusion_backend.cli.mxnet import InputShapes, MXNetModel, Params
from fusion_backend.errors import FusionError
from fusion_backend.serving.settings import Address, Settings, read_token, share_cores
from fusion_backend.subgraph.backends import choose_backends
from fusion_backend.text.names import is_text_model

_EXTRA = {"google", "grpc", "httptools", "orjson", "prometheus_client", "uvicorn", "uvloop"}

_network = partial(typer.Option, rich_help_panel="Network")
_port = partial(_network, min=0, max=65535)
_file = partial(_network, exists=True, dir_okay=False)
_load = partial(typer.Option, rich_help_panel="Load")


@with_options
def serve(
    path: Annotated[
        str,
        typer.Argument(
            metavar="MODEL_OR_FOLDER",
            help="A .fused file, a folder of them, or MXNet's model-symbol.json. Or an embedder, "
            "a reranker or a text classifier, by its name on the Hugging Face hub or its folder.",
        ),
    ],
    host: Annotated[str, _network(help="0.0.0.0 lets other machines in.")] = Address.host,
    port: Annotated[int, _port(help="For HTTP. 0 takes any that is free.")] = Address.port,
    grpc_port: Annotated[int | None, _port(help="Serve gRPC too, on this port.")] = None,
    token_file: Annotated[
        Path | None, _file(help="Holds the bearer token that requests must bring.")
    ] = None,
    tls_cert: Annotated[Path | None, _file(help="A PEM certificate chain, for both ports.")] = None,
    tls_key: Annotated[Path | None, _file(help="The certificate's key.")] = None,
    workers: Annotated[int, _load(min=1, help="Processes. Small models gain from one a core.")] = 1,
    max_batch: Annotated[
        int, _load(min=1, help="Rows that are gathered into one call. 1 turns batching off.")
    ] = Settings.max_batch,
    max_batch_tokens: Annotated[
        int, _load(min=1, help="Tokens of texts in one call. Small requests wait for one call.")
    ] = Settings.max_batch_tokens,
    max_queue: Annotated[
        int, _load(min=1, help="Requests that may wait for one model in one worker.")
    ] = Settings.max_queue,
    timeout: Annotated[
        float, _load(help="Seconds after which a request is given up.")
    ] = Settings.timeout,
    max_body_mb: Annotated[
        int, _load(min=1, help="The largest request, once unpacked.")
    ] = Settings.max_body_mb,
    max_connections: Annotated[
        int, _load(min=1, help="On each port of each worker, if its limit of open files allows.")
    ] = Settings.max_connections,
    load_timeout: Annotated[
        float, _load(help="Seconds in which a model's file must load and warm up.")
    ] = Settings.load_timeout,
    assume_independent_rows: Annotated[
        list[str] | None,
        _load(metavar="MODEL", help="Batch this model, though its graph does not show it is safe."),
    ] = None,
    precision: Annotated[
        str | None,
        typer.Option(
            metavar="NAME", help="If it is built here: float32, bfloat16, float16 or int8."
        ),
    ] = None,
    trust_remote_code: TrustRemoteCode = False,
    input_shapes: InputShapes = None,
    params: Params = None,
    *,
    options: dict[str, Any],
) -> None:
    """Serve models by the Open Inference Protocol, and texts by OpenAI's and TEI's routes too."""
    if (tls_cert is None) != (tls_key is None):
        raise typer.BadParameter("--tls-cert and --tls-key go together")
    if grpc_port == port != 0:
        raise typer.BadParameter("--grpc-port must differ from --port")
    source = MXNetModel.of(path, input_shapes, params) or (path if is_text_model(path) else None)
    if not source and precision is not None:
        raise typer.BadParameter("a saved model has its own precision", param_hint="--precision")
    try:
        from fusion_backend.serving.files import Files
        from fusion_backend.serving.model import load
        from fusion_backend.serving.ports import Ports
        from fusion_backend.serving.supervisor import Supervisor

        _require("httptools", *(() if grpc_port is None else ("grpc", "google.protobuf")))
    except ModuleNotFoundError as error:
        if (error.name or "").partition(".")[0] not in _EXTRA:
            raise
        raise FusionError(
            f"serving needs {error.name}: pip install 'fusion-backend[serve]'"
        ) from None

    choose_backends(config.resolve(options))  # or the first file would be blamed for a wrong name
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    logging.getLogger("fusion_backend.serving").setLevel(logging.INFO)
    settings = Settings(
        max_batch=max_batch,
        max_batch_tokens=max_batch_tokens,
        max_queue=max_queue,
        timeout=timeout,
        max_body_mb=max_body_mb,
        max_connections=max_connections,
        load_timeout=load_timeout,
        assume_independent_rows=tuple(assume_independent_rows or ()),
        token=read_token(token_file),
    )
    address = Address(host, port, grpc_port, tls_cert, tls_key)
    threads = share_cores(workers, options.get("threads"))
    loader = partial(load, settings=settings, options={**options, "threads": threads})
    with contextlib.ExitStack() as stack:
        file = Path(path)
        if source:
            Ports(address, 1).close()  # a taken port should not wait for the build
            file = stack.enter_context(
                built(source, precision or "float32", trust_remote_code, options)
            )
        Supervisor(Files(file), Ports(address, workers), settings, loader).run()


def _require(*modules: str) -> None:
    """Those that only the workers import."""
    for module in modules:
        if find_spec(module) is None:
            raise ModuleNotFoundError(name=module)
