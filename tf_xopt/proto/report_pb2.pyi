from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Report(_message.Message):
    __slots__ = ("format_version", "name", "device", "jit_compile", "memory_limit", "peak_bytes_before", "peak_bytes_after", "flops_before", "flops_after", "entries", "largest_tensors", "trade_offs", "compiled_peak_bytes", "card", "verdict", "is_default_limit", "smallest_limit", "advice", "seconds_before", "seconds_after", "steps", "counted_bytes_before", "replicas", "received_bytes")
    class Verdict(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = ()
        NOT_PLANNED: _ClassVar[Report.Verdict]
        FITS: _ClassVar[Report.Verdict]
        FITS_KNOWN_SIZES: _ClassVar[Report.Verdict]
        OVER_LIMIT: _ClassVar[Report.Verdict]
        NO_LIMIT: _ClassVar[Report.Verdict]
    NOT_PLANNED: Report.Verdict
    FITS: Report.Verdict
    FITS_KNOWN_SIZES: Report.Verdict
    OVER_LIMIT: Report.Verdict
    NO_LIMIT: Report.Verdict
    FORMAT_VERSION_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    DEVICE_FIELD_NUMBER: _ClassVar[int]
    JIT_COMPILE_FIELD_NUMBER: _ClassVar[int]
    MEMORY_LIMIT_FIELD_NUMBER: _ClassVar[int]
    PEAK_BYTES_BEFORE_FIELD_NUMBER: _ClassVar[int]
    PEAK_BYTES_AFTER_FIELD_NUMBER: _ClassVar[int]
    FLOPS_BEFORE_FIELD_NUMBER: _ClassVar[int]
    FLOPS_AFTER_FIELD_NUMBER: _ClassVar[int]
    ENTRIES_FIELD_NUMBER: _ClassVar[int]
    LARGEST_TENSORS_FIELD_NUMBER: _ClassVar[int]
    TRADE_OFFS_FIELD_NUMBER: _ClassVar[int]
    COMPILED_PEAK_BYTES_FIELD_NUMBER: _ClassVar[int]
    CARD_FIELD_NUMBER: _ClassVar[int]
    VERDICT_FIELD_NUMBER: _ClassVar[int]
    IS_DEFAULT_LIMIT_FIELD_NUMBER: _ClassVar[int]
    SMALLEST_LIMIT_FIELD_NUMBER: _ClassVar[int]
    ADVICE_FIELD_NUMBER: _ClassVar[int]
    SECONDS_BEFORE_FIELD_NUMBER: _ClassVar[int]
    SECONDS_AFTER_FIELD_NUMBER: _ClassVar[int]
    STEPS_FIELD_NUMBER: _ClassVar[int]
    COUNTED_BYTES_BEFORE_FIELD_NUMBER: _ClassVar[int]
    REPLICAS_FIELD_NUMBER: _ClassVar[int]
    RECEIVED_BYTES_FIELD_NUMBER: _ClassVar[int]
    format_version: int
    name: str
    device: str
    jit_compile: bool
    memory_limit: int
    peak_bytes_before: int
    peak_bytes_after: int
    flops_before: float
    flops_after: float
    entries: _containers.RepeatedCompositeFieldContainer[Entry]
    largest_tensors: _containers.RepeatedCompositeFieldContainer[Tensor]
    trade_offs: _containers.RepeatedCompositeFieldContainer[TradeOff]
    compiled_peak_bytes: int
    card: str
    verdict: Report.Verdict
    is_default_limit: bool
    smallest_limit: int
    advice: _containers.RepeatedScalarFieldContainer[str]
    seconds_before: float
    seconds_after: float
    steps: _containers.RepeatedCompositeFieldContainer[Step]
    counted_bytes_before: int
    replicas: int
    received_bytes: int
    def __init__(self, format_version: _Optional[int] = ..., name: _Optional[str] = ..., device: _Optional[str] = ..., jit_compile: bool = ..., memory_limit: _Optional[int] = ..., peak_bytes_before: _Optional[int] = ..., peak_bytes_after: _Optional[int] = ..., flops_before: _Optional[float] = ..., flops_after: _Optional[float] = ..., entries: _Optional[_Iterable[_Union[Entry, _Mapping]]] = ..., largest_tensors: _Optional[_Iterable[_Union[Tensor, _Mapping]]] = ..., trade_offs: _Optional[_Iterable[_Union[TradeOff, _Mapping]]] = ..., compiled_peak_bytes: _Optional[int] = ..., card: _Optional[str] = ..., verdict: _Optional[_Union[Report.Verdict, str]] = ..., is_default_limit: bool = ..., smallest_limit: _Optional[int] = ..., advice: _Optional[_Iterable[str]] = ..., seconds_before: _Optional[float] = ..., seconds_after: _Optional[float] = ..., steps: _Optional[_Iterable[_Union[Step, _Mapping]]] = ..., counted_bytes_before: _Optional[int] = ..., replicas: _Optional[int] = ..., received_bytes: _Optional[int] = ...) -> None: ...

class Step(_message.Message):
    __slots__ = ("name", "op", "seconds", "source")
    NAME_FIELD_NUMBER: _ClassVar[int]
    OP_FIELD_NUMBER: _ClassVar[int]
    SECONDS_FIELD_NUMBER: _ClassVar[int]
    SOURCE_FIELD_NUMBER: _ClassVar[int]
    name: str
    op: str
    seconds: float
    source: str
    def __init__(self, name: _Optional[str] = ..., op: _Optional[str] = ..., seconds: _Optional[float] = ..., source: _Optional[str] = ...) -> None: ...

class TradeOff(_message.Message):
    __slots__ = ("memory_limit", "peak_bytes", "flops", "relative_time", "seconds")
    MEMORY_LIMIT_FIELD_NUMBER: _ClassVar[int]
    PEAK_BYTES_FIELD_NUMBER: _ClassVar[int]
    FLOPS_FIELD_NUMBER: _ClassVar[int]
    RELATIVE_TIME_FIELD_NUMBER: _ClassVar[int]
    SECONDS_FIELD_NUMBER: _ClassVar[int]
    memory_limit: int
    peak_bytes: int
    flops: float
    relative_time: float
    seconds: float
    def __init__(self, memory_limit: _Optional[int] = ..., peak_bytes: _Optional[int] = ..., flops: _Optional[float] = ..., relative_time: _Optional[float] = ..., seconds: _Optional[float] = ...) -> None: ...

class Entry(_message.Message):
    __slots__ = ("kind", "pass_name", "message", "source", "loop", "bytes", "seconds")
    class Kind(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = ()
        REWRITTEN: _ClassVar[Entry.Kind]
        LEFT_ALONE: _ClassVar[Entry.Kind]
        WARNING: _ClassVar[Entry.Kind]
    REWRITTEN: Entry.Kind
    LEFT_ALONE: Entry.Kind
    WARNING: Entry.Kind
    KIND_FIELD_NUMBER: _ClassVar[int]
    PASS_NAME_FIELD_NUMBER: _ClassVar[int]
    MESSAGE_FIELD_NUMBER: _ClassVar[int]
    SOURCE_FIELD_NUMBER: _ClassVar[int]
    LOOP_FIELD_NUMBER: _ClassVar[int]
    BYTES_FIELD_NUMBER: _ClassVar[int]
    SECONDS_FIELD_NUMBER: _ClassVar[int]
    kind: Entry.Kind
    pass_name: str
    message: str
    source: str
    loop: Loop
    bytes: int
    seconds: float
    def __init__(self, kind: _Optional[_Union[Entry.Kind, str]] = ..., pass_name: _Optional[str] = ..., message: _Optional[str] = ..., source: _Optional[str] = ..., loop: _Optional[_Union[Loop, _Mapping]] = ..., bytes: _Optional[int] = ..., seconds: _Optional[float] = ...) -> None: ...

class Loop(_message.Message):
    __slots__ = ("extent", "tile", "trips", "remainder", "depth", "results", "recomputed", "trips_per_replica", "received_bytes")
    EXTENT_FIELD_NUMBER: _ClassVar[int]
    TILE_FIELD_NUMBER: _ClassVar[int]
    TRIPS_FIELD_NUMBER: _ClassVar[int]
    REMAINDER_FIELD_NUMBER: _ClassVar[int]
    DEPTH_FIELD_NUMBER: _ClassVar[int]
    RESULTS_FIELD_NUMBER: _ClassVar[int]
    RECOMPUTED_FIELD_NUMBER: _ClassVar[int]
    TRIPS_PER_REPLICA_FIELD_NUMBER: _ClassVar[int]
    RECEIVED_BYTES_FIELD_NUMBER: _ClassVar[int]
    extent: int
    tile: int
    trips: int
    remainder: int
    depth: int
    results: _containers.RepeatedScalarFieldContainer[str]
    recomputed: _containers.RepeatedScalarFieldContainer[str]
    trips_per_replica: int
    received_bytes: int
    def __init__(self, extent: _Optional[int] = ..., tile: _Optional[int] = ..., trips: _Optional[int] = ..., remainder: _Optional[int] = ..., depth: _Optional[int] = ..., results: _Optional[_Iterable[str]] = ..., recomputed: _Optional[_Iterable[str]] = ..., trips_per_replica: _Optional[int] = ..., received_bytes: _Optional[int] = ...) -> None: ...

class Tensor(_message.Message):
    __slots__ = ("name", "op", "type", "bytes", "source", "is_fused")
    NAME_FIELD_NUMBER: _ClassVar[int]
    OP_FIELD_NUMBER: _ClassVar[int]
    TYPE_FIELD_NUMBER: _ClassVar[int]
    BYTES_FIELD_NUMBER: _ClassVar[int]
    SOURCE_FIELD_NUMBER: _ClassVar[int]
    IS_FUSED_FIELD_NUMBER: _ClassVar[int]
    name: str
    op: str
    type: str
    bytes: int
    source: str
    is_fused: bool
    def __init__(self, name: _Optional[str] = ..., op: _Optional[str] = ..., type: _Optional[str] = ..., bytes: _Optional[int] = ..., source: _Optional[str] = ..., is_fused: bool = ...) -> None: ...
