"""The Open Inference Protocol v2, over HTTP and gRPC. It needs no torch.

    supervisor  worker          the processes of `fusion-backend serve`,
    ports  channel              and their sockets
    ray                         the same routes from Ray Serve's replicas
    connection  asgi  bodies    HTTP
    rpc  messages               gRPC
    service  batching  metrics  the models by name, whatever the transport
    files  model  tensors       a model: its file, its call, and its tensors on the wire

Only `ray.build` is public.
"""
