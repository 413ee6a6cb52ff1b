"""The Open Inference Protocol v2, over HTTP and gRPC, and routes for texts. It needs no torch.

    supervisor  worker              the processes of `fusion-backend serve`,
    ports  channel                  and their sockets
    ray                             the same routes from Ray Serve's replicas
    listener  connection            HTTP: its connections,
    asgi  bodies                    and its routes
    text_routes                     OpenAI's and TEI's routes
    rpc  messages                   gRPC
    service  exchange  metrics      the models by name and their requests, whatever the transport
    batching  lanes                 what shares a call, what is cut, and whose turn it is
    files  model  tensors           a model: its file, its call, and its tensors on the wire,
    deltas                          the updates that are dropped beside that file,
    costs  layout                   and what a call costs and where it has its rows
    texts                           a model of texts, and its tokenizer's turns

Only `ray.build` is public.
"""
