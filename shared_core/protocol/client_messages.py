"""The few protobuf messages that a client needs, in a descriptor pool of their own.

tritonclient and the KServe SDK both put the protocol's messages into protobuf's default pool, so a
process can import only one of them. These work beside either.
"""

from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

# For each message, its fields by number. "*" marks a repeated one. A map is a list of pairs.
_MESSAGES = {
    "Parameter": {1: "bool bool_param", 2: "int64 int64_param", 3: "string string_param"},
    "NamedParameter": {1: "string key", 2: "Parameter value"},
    "Property": {1: "string key", 2: "string value"},
    "Tensor": {1: "string name", 2: "string datatype", 3: "*int64 shape"},
    "InferRequest": {
        1: "string model_name",
        3: "string id",
        4: "*NamedParameter parameters",
        5: "*Tensor inputs",
        6: "*Tensor outputs",
        7: "*bytes raw_input_contents",
    },
    "InferResponse": {5: "*Tensor outputs", 6: "*bytes raw_output_contents"},
    "ModelIndex": {1: "string name", 3: "string state"},
    "RepositoryIndex": {1: "*ModelIndex models"},
    # The field that KServe's `ModelMetadataResponse` has, and Triton's copy of it lacks.
    "ModelProperties": {6: "*Property properties"},
}


def _build() -> dict[str, Any]:
    kinds = descriptor_pb2.FieldDescriptorProto
    file = descriptor_pb2.FileDescriptorProto(name="laya.proto", package="laya", syntax="proto3")
    for name, fields in _MESSAGES.items():
        message = file.message_type.add(name=name)
        for number, declaration in fields.items():
            kind, field_name = declaration.lstrip("*").split()
            field = message.field.add(name=field_name, number=number)
            field.label = kinds.LABEL_REPEATED if "*" in declaration else kinds.LABEL_OPTIONAL
            if kind in _MESSAGES:
                field.type, field.type_name = kinds.TYPE_MESSAGE, f".laya.{kind}"
            else:
                field.type = getattr(kinds, f"TYPE_{kind.upper()}")
    classes = message_factory.GetMessages([file], descriptor_pool.DescriptorPool())
    return {name.removeprefix("laya."): kind for name, kind in classes.items()}


_classes = _build()
InferRequest, InferResponse = _classes["InferRequest"], _classes["InferResponse"]
RepositoryIndex, ModelProperties = _classes["RepositoryIndex"], _classes["ModelProperties"]
