"""The protocol's gRPC messages, built from their field numbers.

Generated code would tie us to one range of protobuf's versions, and would claim the package
`inference` in the default pool, where tritonclient and KServe put theirs. Ours have their own.
"""

from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

SERVICE = "inference.GRPCInferenceService"

# Fields are numbered from 1, in order, and a dash skips a number. A star means repeated. A map is,
# on the wire, a repeated pair, an enum is an int32, and the choices of a oneof are plain fields.
_MESSAGES = {
    "Empty": "",
    "Flag": "bool value",
    "ModelRequest": "string name, string version",
    "ServerMetadata": "string name, string version, *string extensions",
    "TensorMetadata": "string name, string datatype, *int64 shape",
    "ModelMetadata": (
        "string name, *string versions, string platform, "
        "*TensorMetadata inputs, *TensorMetadata outputs"
    ),
    "InputConfig": "string name, int32 data_type, -, *int64 dims",
    "OutputConfig": "string name, int32 data_type, *int64 dims",
    "Config": (
        "string name, string platform, -, int32 max_batch_size, "
        "*InputConfig input, *OutputConfig output"
    ),
    "ModelConfig": "Config config",
    "Value": (
        "bool bool_param, int64 int64_param, string string_param, double double_param, "
        "uint64 uint64_param"
    ),
    "Parameter": "string key, Value value",
    "Contents": (
        "*bool bool_contents, *int32 int_contents, *int64 int64_contents, *uint32 uint_contents, "
        "*uint64 uint64_contents, *float fp32_contents, *double fp64_contents, "
        "*bytes bytes_contents"
    ),
    "Tensor": (
        "string name, string datatype, *int64 shape, *Parameter parameters, Contents contents"
    ),
    "WantedOutput": "string name, *Parameter parameters",
    "InferRequest": (
        "string model_name, string model_version, string id, *Parameter parameters, "
        "*Tensor inputs, *WantedOutput outputs, *bytes raw_input_contents"
    ),
    "InferResponse": (
        "string model_name, string model_version, string id, *Parameter parameters, "
        "*Tensor outputs, *bytes raw_output_contents"
    ),
}
# The values of the configuration's enum, from 0.
DATA_TYPES = [
    f"TYPE_{name}"
    for name in "INVALID BOOL UINT8 UINT16 UINT32 UINT64 INT8 INT16 INT32 INT64 FP16 FP32 FP64 "
    "STRING BF16".split()
]


def _build() -> dict[str, Any]:
    kinds: Any = descriptor_pb2.FieldDescriptorProto
    file = descriptor_pb2.FileDescriptorProto(name="serving.proto", syntax="proto3")
    for message, fields in _MESSAGES.items():
        described = file.message_type.add(name=message)
        for number, field in enumerate(filter(None, fields.split(", ")), 1):
            if field == "-":
                continue
            kind, name = field.lstrip("*").split()
            label = kinds.LABEL_REPEATED if field.startswith("*") else kinds.LABEL_OPTIONAL
            added = described.field.add(name=name, number=number, label=label)
            if kind in _MESSAGES:
                added.type, added.type_name = kinds.TYPE_MESSAGE, f".{kind}"
            else:
                added.type = getattr(kinds, f"TYPE_{kind.upper()}")
    pool = descriptor_pool.DescriptorPool()
    pool.AddSerializedFile(file.SerializeToString())
    return {
        name: message_factory.GetMessageClass(pool.FindMessageTypeByName(name))
        for name in _MESSAGES
    }


CLASSES = _build()
