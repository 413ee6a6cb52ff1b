"""The `serve` command. What needs the `serve` extra is imported when it runs."""

import contextlib
import logging
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated, Any

import typer

from fusion_backend import config
from fusion_backend.cli.flags import with_options
from fusion_backend.cli.mxnet import InputShapes, MXNetModel, Params
from fusion_backend.errors import FusionError
from fusion_backend.serving.settings import Address, Settings, read_token, share_cores
from fusion_backend.subgraph.backends import choose_backends

_EXTRA = {"google", "grpc", "httptools", "orjson", "prometheus_client", "uvicorn", "uvloop"}

_network = partial(typer.Option, rich_help_panel="Network")
_port = partial(_network, min=0, max=65535)
_file = partial(_network, exists=True, dir_okay=False)
_load = partial(typer.Option, rich_help_panel="Load")


@with_options
def serve(
    path: Annotated[
        Path,
        typer.Argument(
            metavar="MODEL_OR_FOLDER",
            help="A .fused file, a folder of them, or MXNet's model-symbol.json.",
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
    input_shapes: InputShapes = None,
    params: Params = None,
    *,
    options: dict[str, Any],
) -> None:
    """Serve saved models by the Open Inference Protocol, over HTTP and gRPC."""
    if (tls_cert is None) != (tls_key is None):
        raise typer.BadParameter("--tls-cert and --tls-key go together")
    if grpc_port == port != 0:
        raise typer.BadParameter("--grpc-port must differ from --port")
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
        max_queue=max_queue,
        timeout=timeout,
        max_body_mb=max_body_mb,
        max_connections=max_connections,
        load_timeout=load_timeout,
        assume_independent_rows=tuple(assume_independent_rows or ()),
        token=read_token(token_file),
    )
    options = {**options, "threads": share_cores(workers, options.get("threads"))}
    mxnet = MXNetModel.of(str(path), input_shapes, params)
    with mxnet.saved(options) if mxnet else contextlib.nullcontext(path) as served:
        files = Files(served)
        ports = Ports(Address(host, port, grpc_port, tls_cert, tls_key), workers)
        Supervisor(files, ports, settings, partial(load, settings=settings, options=options)).run()


def _require(*modules: str) -> None:
    """Those that only the workers import."""
    for module in modules:
        if find_spec(module) is None:
            raise ModuleNotFoundError(name=module)
