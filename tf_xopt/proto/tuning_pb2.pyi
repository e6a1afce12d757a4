from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class CacheFile(_message.Message):
    __slots__ = ("format_version", "payload", "sha256")
    FORMAT_VERSION_FIELD_NUMBER: _ClassVar[int]
    PAYLOAD_FIELD_NUMBER: _ClassVar[int]
    SHA256_FIELD_NUMBER: _ClassVar[int]
    format_version: int
    payload: bytes
    sha256: bytes
    def __init__(self, format_version: _Optional[int] = ..., payload: _Optional[bytes] = ..., sha256: _Optional[bytes] = ...) -> None: ...

class TunedLoop(_message.Message):
    __slots__ = ("workload", "platform", "measurements", "ops")
    WORKLOAD_FIELD_NUMBER: _ClassVar[int]
    PLATFORM_FIELD_NUMBER: _ClassVar[int]
    MEASUREMENTS_FIELD_NUMBER: _ClassVar[int]
    OPS_FIELD_NUMBER: _ClassVar[int]
    workload: str
    platform: str
    measurements: _containers.RepeatedCompositeFieldContainer[Measurement]
    ops: _containers.RepeatedCompositeFieldContainer[Op]
    def __init__(self, workload: _Optional[str] = ..., platform: _Optional[str] = ..., measurements: _Optional[_Iterable[_Union[Measurement, _Mapping]]] = ..., ops: _Optional[_Iterable[_Union[Op, _Mapping]]] = ...) -> None: ...

class Measurement(_message.Message):
    __slots__ = ("tile", "is_nested", "is_turned", "seconds", "predicted_seconds", "trips", "tile_shape", "tile_bytes", "peak_bytes", "has_product", "round_seconds", "work")
    class WorkEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: float
        def __init__(self, key: _Optional[str] = ..., value: _Optional[float] = ...) -> None: ...
    TILE_FIELD_NUMBER: _ClassVar[int]
    IS_NESTED_FIELD_NUMBER: _ClassVar[int]
    IS_TURNED_FIELD_NUMBER: _ClassVar[int]
    SECONDS_FIELD_NUMBER: _ClassVar[int]
    PREDICTED_SECONDS_FIELD_NUMBER: _ClassVar[int]
    TRIPS_FIELD_NUMBER: _ClassVar[int]
    TILE_SHAPE_FIELD_NUMBER: _ClassVar[int]
    TILE_BYTES_FIELD_NUMBER: _ClassVar[int]
    PEAK_BYTES_FIELD_NUMBER: _ClassVar[int]
    HAS_PRODUCT_FIELD_NUMBER: _ClassVar[int]
    ROUND_SECONDS_FIELD_NUMBER: _ClassVar[int]
    WORK_FIELD_NUMBER: _ClassVar[int]
    tile: int
    is_nested: bool
    is_turned: bool
    seconds: float
    predicted_seconds: float
    trips: float
    tile_shape: _containers.RepeatedScalarFieldContainer[int]
    tile_bytes: int
    peak_bytes: int
    has_product: bool
    round_seconds: _containers.RepeatedScalarFieldContainer[float]
    work: _containers.ScalarMap[str, float]
    def __init__(self, tile: _Optional[int] = ..., is_nested: bool = ..., is_turned: bool = ..., seconds: _Optional[float] = ..., predicted_seconds: _Optional[float] = ..., trips: _Optional[float] = ..., tile_shape: _Optional[_Iterable[int]] = ..., tile_bytes: _Optional[int] = ..., peak_bytes: _Optional[int] = ..., has_product: bool = ..., round_seconds: _Optional[_Iterable[float]] = ..., work: _Optional[_Mapping[str, float]] = ...) -> None: ...

class Op(_message.Message):
    __slots__ = ("op", "dtype", "shape", "operands", "is_output", "results", "axes")
    OP_FIELD_NUMBER: _ClassVar[int]
    DTYPE_FIELD_NUMBER: _ClassVar[int]
    SHAPE_FIELD_NUMBER: _ClassVar[int]
    OPERANDS_FIELD_NUMBER: _ClassVar[int]
    IS_OUTPUT_FIELD_NUMBER: _ClassVar[int]
    RESULTS_FIELD_NUMBER: _ClassVar[int]
    AXES_FIELD_NUMBER: _ClassVar[int]
    op: str
    dtype: str
    shape: _containers.RepeatedScalarFieldContainer[int]
    operands: _containers.RepeatedScalarFieldContainer[int]
    is_output: bool
    results: int
    axes: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, op: _Optional[str] = ..., dtype: _Optional[str] = ..., shape: _Optional[_Iterable[int]] = ..., operands: _Optional[_Iterable[int]] = ..., is_output: bool = ..., results: _Optional[int] = ..., axes: _Optional[_Iterable[int]] = ...) -> None: ...

class Ranking(_message.Message):
    __slots__ = ("weights", "platform")
    class WeightsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: float
        def __init__(self, key: _Optional[str] = ..., value: _Optional[float] = ...) -> None: ...
    WEIGHTS_FIELD_NUMBER: _ClassVar[int]
    PLATFORM_FIELD_NUMBER: _ClassVar[int]
    weights: _containers.ScalarMap[str, float]
    platform: str
    def __init__(self, weights: _Optional[_Mapping[str, float]] = ..., platform: _Optional[str] = ...) -> None: ...
