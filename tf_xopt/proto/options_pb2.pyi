from google.protobuf import descriptor_pb2 as _descriptor_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Optional as _Optional

DESCRIPTOR: _descriptor.FileDescriptor
HELP_FIELD_NUMBER: _ClassVar[int]
help: _descriptor.FieldDescriptor
CHOICES_FIELD_NUMBER: _ClassVar[int]
choices: _descriptor.FieldDescriptor
IS_SIZE_FIELD_NUMBER: _ClassVar[int]
is_size: _descriptor.FieldDescriptor

class Options(_message.Message):
    __slots__ = ("memory_limit", "check_memory", "jit_compile", "device", "max_unknown_dim", "tensor_size_threshold", "tensor_split_size", "disable_passes", "enable_passes_only", "fast_math", "strict", "dump_to", "scheduler", "autotune", "autotune_candidates", "autotune_seconds", "store_gradients", "all_functions")
    MEMORY_LIMIT_FIELD_NUMBER: _ClassVar[int]
    CHECK_MEMORY_FIELD_NUMBER: _ClassVar[int]
    JIT_COMPILE_FIELD_NUMBER: _ClassVar[int]
    DEVICE_FIELD_NUMBER: _ClassVar[int]
    MAX_UNKNOWN_DIM_FIELD_NUMBER: _ClassVar[int]
    TENSOR_SIZE_THRESHOLD_FIELD_NUMBER: _ClassVar[int]
    TENSOR_SPLIT_SIZE_FIELD_NUMBER: _ClassVar[int]
    DISABLE_PASSES_FIELD_NUMBER: _ClassVar[int]
    ENABLE_PASSES_ONLY_FIELD_NUMBER: _ClassVar[int]
    FAST_MATH_FIELD_NUMBER: _ClassVar[int]
    STRICT_FIELD_NUMBER: _ClassVar[int]
    DUMP_TO_FIELD_NUMBER: _ClassVar[int]
    SCHEDULER_FIELD_NUMBER: _ClassVar[int]
    AUTOTUNE_FIELD_NUMBER: _ClassVar[int]
    AUTOTUNE_CANDIDATES_FIELD_NUMBER: _ClassVar[int]
    AUTOTUNE_SECONDS_FIELD_NUMBER: _ClassVar[int]
    STORE_GRADIENTS_FIELD_NUMBER: _ClassVar[int]
    ALL_FUNCTIONS_FIELD_NUMBER: _ClassVar[int]
    memory_limit: int
    check_memory: bool
    jit_compile: bool
    device: str
    max_unknown_dim: int
    tensor_size_threshold: int
    tensor_split_size: int
    disable_passes: _containers.RepeatedScalarFieldContainer[str]
    enable_passes_only: _containers.RepeatedScalarFieldContainer[str]
    fast_math: bool
    strict: bool
    dump_to: str
    scheduler: str
    autotune: bool
    autotune_candidates: int
    autotune_seconds: int
    store_gradients: bool
    all_functions: bool
    def __init__(self, memory_limit: _Optional[int] = ..., check_memory: bool = ..., jit_compile: bool = ..., device: _Optional[str] = ..., max_unknown_dim: _Optional[int] = ..., tensor_size_threshold: _Optional[int] = ..., tensor_split_size: _Optional[int] = ..., disable_passes: _Optional[_Iterable[str]] = ..., enable_passes_only: _Optional[_Iterable[str]] = ..., fast_math: bool = ..., strict: bool = ..., dump_to: _Optional[str] = ..., scheduler: _Optional[str] = ..., autotune: bool = ..., autotune_candidates: _Optional[int] = ..., autotune_seconds: _Optional[int] = ..., store_gradients: bool = ..., all_functions: bool = ...) -> None: ...
