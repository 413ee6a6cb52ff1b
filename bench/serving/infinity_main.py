"""Infinity's command, in its own environment, with ONNX Runtime held to the cores that it is given.

By itself that starts a thread for each core of the machine, and pins them there.
"""

import os

import onnxruntime as ort


class _Session(ort.InferenceSession):
    def __init__(self, model: str, sess_options: ort.SessionOptions | None = None, **rest: object):
        options = sess_options or ort.SessionOptions()
        options.intra_op_num_threads = len(os.sched_getaffinity(0))
        super().__init__(model, options, **rest)


if __name__ == "__main__":
    ort.disable_telemetry_events()
    ort.InferenceSession = _Session
    from infinity_emb.cli import cli

    cli()
