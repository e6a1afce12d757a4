"""Traits of ops that have no rule, and so always run on whole tensors."""

from tf_xopt.graph.ir import EXTENTS, PARAMETER, WHILE_OPS
from tf_xopt.rules import traits

PLACEHOLDERS = ("Placeholder", "PlaceholderV2", "PlaceholderWithDefault")
SPARSE_SEGMENT_OPS = tuple(
    f"SparseSegment{how}{form}" for how in ("Sum", "Mean", "SqrtN") for form in ("", "WithNumSegments")
)

traits.GIVEN.declare([PARAMETER, EXTENTS, *PLACEHOLDERS, "Const", "ReadVariableOp", "VariableV2"])
traits.ALIAS.declare("EnsureShape IdentityN CheckNumerics XlaOptimizationBarrier")
traits.BARRIER.declare("XlaOptimizationBarrier")
traits.UPDATE.declare("XlaDynamicUpdateSlice TensorListSetItem TensorListPushBack TensorListPopBack")
traits.UPDATE.declare("TensorScatterAdd")
traits.COPIES_LIST.declare("TensorListFromTensor TensorListStack TensorListConcatV2 TensorListSplit AddN")
traits.LOOP.declare(WHILE_OPS)
traits.RESERVES.declare("FusedBatchNormV3 FusedBatchNormGradV3")
traits.WRITES_VARIABLE.declare("AssignVariableOp")
traits.ADDS_TO_VARIABLE.declare("AssignAddVariableOp AssignSubVariableOp")
traits.CHANGES_VARIABLE.declare(traits.ADDS_TO_VARIABLE | traits.WRITES_VARIABLE)
traits.READS_SHAPE.declare("Shape ShapeN Size Rank")
traits.DATA_OPERANDS.update(
    dict.fromkeys(["LookupTableFindV2", *SPARSE_SEGMENT_OPS], 3),
    SparseReshape=1,
    ResourceGather=2,
    SparseFillEmptyRows=2,
)
traits.scratch_grows_with(
    [
        *(f"TensorScatter{how}" for how in ("Add", "Sub", "Update", "Max", "Min")),
        *(f"ResourceScatter{how}" for how in ("Add", "Sub", "Update", "NdAdd", "NdUpdate")),
        *SPARSE_SEGMENT_OPS,
        "ResourceGather",
    ],
    traits.index_operands,
)
