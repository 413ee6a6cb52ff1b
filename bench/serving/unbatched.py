"""ONNX Runtime behind our own processes and HTTP stack, with a call for each request."""

import sys
from functools import partial
from pathlib import Path

import onnxruntime as ort

from fusion_backend.calling.shapes import TensorSpec
from fusion_backend.graph import Dim
from fusion_backend.serving.files import Files, Snapshot
from fusion_backend.serving.model import Model
from fusion_backend.serving.ports import Ports
from fusion_backend.serving.settings import Address, Settings
from fusion_backend.serving.supervisor import Supervisor
from fusion_backend.serving.tensors import Signature


def load(onnx: str, _: Snapshot) -> Model:
    """Our file only gives the model its name."""
    ort.disable_telemetry_events()
    options = ort.SessionOptions()
    options.intra_op_num_threads = 1
    session = ort.InferenceSession(onnx, options, ["CPUExecutionProvider"])
    x, y = (
        TensorSpec(each.name, "float32", (Dim("rows"), each.shape[1]))
        for each in (*session.get_inputs(), *session.get_outputs())
    )
    return Model(lambda tensors: session.run([y.name], {x.name: tensors[0]}), Signature([x], [y]))


if __name__ == "__main__":
    model, onnx, port, workers = sys.argv[1:]
    ports = Ports(Address(port=int(port)), int(workers))
    Supervisor(Files(Path(model)), ports, Settings(), partial(load, onnx)).run()
