"""The protocol's gRPC messages, built from their field numbers.

Generated code would tie us to one range of protobuf's versions, and would claim the package
`inference` in the default pool, where tritonclient and KServe put theirs. Ours have their own.
"""

from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

SERVICE = "inference.GRPCInferenceService"

# Fields are numbered from 1, in order. A star means repeated. A map is, on the wire, a repeated
# pair, and the choices of a oneof are plain fields.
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


def _build() -> dict[str, Any]:
    kinds: Any = descriptor_pb2.FieldDescriptorProto
    file = descriptor_pb2.FileDescriptorProto(name="serving.proto", syntax="proto3")
    for message, fields in _MESSAGES.items():
        described = file.message_type.add(name=message)
        for number, field in enumerate(filter(None, fields.split(", ")), 1):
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
