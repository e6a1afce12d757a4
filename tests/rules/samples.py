"""At least one use of every op in the rule table, as `(op, function, arguments)`."""

import inspect

import numpy as np
import tensorflow as tf
from harness import integers, normal

from tf_xopt.rules import elementwise
from tf_xopt.tf_internals import op_def

raw = tf.raw_ops
X, Y = normal(7, 5, 11), normal(7, 5, 11, seed=1)
IMAGES, VOLUMES, SQUARES = normal(7, 6, 6, 4), normal(7, 4, 4, 4, 2), normal(7, 5, 5)
STRIP = normal(1, 13, 11, 1)
POSITIVE = SQUARES @ tf.linalg.matrix_transpose(SQUARES) + 3 * tf.eye(5)
TIES = tf.cast(integers(3, 7, 5, 11), "float32")
COMPLEX = normal(7, 5, 11, dtype="complex64")
IDS = [0, 0, 1, 3, 3, 3, 4]


def call(op, *args, **attrs):
    """A raw op, with its operands by position."""
    names = inspect.signature(getattr(raw, op)).parameters
    return getattr(raw, op)(**dict(zip(names, args)), **attrs)


def sample(op, *args, const=(), **attrs):
    """`args` become the function's arguments, and `const` follows them as constant operands."""
    return op, lambda *xs: call(op, *xs, *const, **attrs), args


def _elementwise(op):
    arity = len(op_def(op).input_arg)
    shapes = [(7, 5, 11), (5, 1) if op in elementwise.BROADCASTING else (7, 5, 11), (7, 5, 11)][:arity]
    operands = [0.5 + 0.3 * tf.tanh(normal(*shape, seed=seed)) for seed, shape in enumerate(shapes)]
    if op.startswith("Logical"):
        operands = [x > 0.5 for x in operands]
    elif (
        op.startswith("Bitwise") or op.endswith("Shift") or op in ("Invert", "PopulationCount", "TruncateDiv")
    ):
        operands = [tf.cast(x * 9, "int32") for x in operands]
    elif op in ("Angle", "ComplexAbs", "Conj", "Imag", "Real"):
        operands = [COMPLEX]
    elif op in ("Acosh", "Zeta"):
        operands[0] += 1
    elif op in ("SelectV2", "Polygamma"):
        operands[0] = operands[0] > 0.5 if op == "SelectV2" else tf.round(operands[0] * 3)
    return sample(op, *operands, **({"DstT": tf.float64} if op == "Cast" else {}))


ELEMENTWISE = [
    _elementwise(op)
    for op in sorted({*elementwise.UNARY, *elementwise.BROADCASTING, *elementwise.GRADIENTS, "Betainc"})
    if op != elementwise.ONCE
]
_WINDOW = {"ksize": [1, 2, 2, 1], "strides": [1, 2, 2, 1], "padding": "VALID"}
_OVERLAPPING = {"ksize": [1, 3, 4, 1], "strides": [1, 2, 1, 1], "padding": "SAME"}
_CUBE = {"ksize": [1, 2, 2, 2, 1], "strides": [1, 2, 2, 2, 1], "padding": "VALID"}


def _gradient(op, forward, *args):
    def fn(*xs):
        return tf.gradients(tf.sin(forward(*xs)), list(xs))

    return op, fn, args


def _convolutions(name, forward, x, kernel, suffix=""):
    return [
        (name, forward, (x, kernel)),
        _gradient(f"{name}BackpropInput{suffix}", forward, x, kernel),
        _gradient(f"{name}BackpropFilter{suffix}", forward, x, kernel),
    ]


def _uniform(shape, dtype, counter=(5, 9), op="StatelessRandomUniformV2", bounds=()):
    key, counter = tf.constant([77], tf.uint64), tf.constant(np.array(counter, np.uint64))
    attrs = {} if bounds else {"dtype": dtype}
    return op, lambda k, c: call(op, shape, k, c, 3, *bounds, **attrs), (key, counter)


OTHERS = [
    ("AddN", lambda x, y: tf.add_n([x, y, x]), (X, Y)),
    sample("ApproximateEqual", X, Y, tolerance=0.5),
    sample("ClipByValue", X, const=(-0.5, 0.5)),
    sample("Select", X[:, 0, 0] > 0, X, Y),
    sample("Select", X > 0, X, Y),
    sample("Bitcast", X, type=tf.int32),
    # Contractions
    *(sample("MatMul", normal(*a), normal(*b), transpose_a=a[0] == 5, transpose_b=b[0] == 11)
      for a in [(7, 5), (5, 7)] for b in [(5, 11), (11, 5)]),
    sample("MatMul", normal(7, 501, dtype="float16"), normal(501, 5, dtype="float16")),
    sample("BatchMatMul", X, Y, adj_y=True),
    sample("BatchMatMulV2", normal(5, 1, 7, 11, dtype="complex64"), normal(7, 7, 5, dtype="complex64"), adj_x=True),
    sample("BatchMatMulV3", X, normal(11, 5), Tout=tf.float32),
    ("Einsum", lambda x, y: tf.einsum("...ij,...kj->k...i", x, y), (X, Y[:1])),
    ("Einsum", lambda x: tf.einsum("bii->ib", x), (SQUARES,)),
    ("Einsum", lambda x: tf.einsum("bii->b", x), (SQUARES,)),
    # Reductions
    *(sample(op, TIES + 0.5, const=[axes], keep_dims=keep)
      for op in ("Sum", "Prod", "Max", "Min", "Mean", "EuclideanNorm") for axes, keep in [([0, -1], False), (1, True)]),
    *(sample(op, TIES > 0, const=[1]) for op in ("Any", "All")),
    *(sample(op, x, const=[axis]) for op in ("ArgMax", "ArgMin") for x, axis in [(TIES, -1), (integers(3, 7, 11), 0)]),
    sample("Mean", normal(5, 4099, dtype="bfloat16") + 3, const=[1]),
    sample("L2Loss", X),
    sample("TopKV2", tf.cast(integers(4, 7, 23), "float32"), const=[3]),
    *(sample(op, X, const=[1], reverse=True) for op in ("Cumsum", "Cumprod", "CumulativeLogsumexp")),
    # Layout
    sample("Reshape", normal(14, 5, 22), const=[[7, 10, 11, 2]]),
    sample("Reshape", X, const=[[35, 1, 11]]),
    sample("ExpandDims", X, const=[1]),
    sample("Squeeze", X[:, None]),
    sample("Transpose", X, const=[[2, 0, 1]]),
    sample("ConjugateTranspose", COMPLEX, const=[[1, 2, 0]]),
    sample("BroadcastTo", normal(5, 1), const=[[7, 5, 11]]),
    ("Fill", lambda x: tf.fill([23, 17], x), (tf.constant(2.5),)),
    ("Range", lambda: tf.range(3, 1000, 3), ()),
    ("Range", lambda: tf.range(500.0, 0.0, -0.5), ()),
    ("Pack", lambda x, y: tf.stack([x, y], 1), (X, Y)),
    ("Unpack", lambda x: tf.unstack(x, axis=1), (X,)),
    # Slicing
    sample("Slice", X, const=([1, 0, 2], [5, -1, 7])),
    ("Slice", lambda x, i: tf.slice(x, [0, i, 0], [7, 2, 11]), (X, tf.constant(2))),
    ("StridedSlice", lambda x: x[::-1, None, ..., 1::2], (X,)),
    ("StridedSlice", lambda x: x[1:-1, -2, 9:0:-2], (X,)),
    _gradient("StridedSliceGrad", lambda x: x[:, None, 3::-2, ...], X),
    _gradient("StridedSliceGrad", lambda x: x[..., 2, :], X),
    _gradient("StridedSliceGrad", lambda x: x[::-1, 1:-1, 2::3], X),
    sample("ReverseV2", X, const=[[0, -1]]),
    sample("Pad", X, const=[[[2, 2], [0, 0], [0, 2]]]),
    sample("PadV2", X, const=([[0, 0], [3, 3], [2, 0]], 4.0)),
    *(sample(op, X, const=[[[0, 0], [1, 0], [2, 1]]], mode=mode)
      for op in ("MirrorPad", "MirrorPadGrad") for mode in ("REFLECT", "SYMMETRIC")),
    ("ConcatV2", lambda *xs: tf.concat(xs, -2), (X, Y[:, :1], Y)),
    ("Split", lambda x: tf.split(x, 5, 1), (X,)),
    ("SplitV", lambda x: tf.split(x, [3, 8], -1), (X,)),
    sample("Tile", normal(5, 1, 7), const=[[3, 5, 1]]),
    # Indexing
    sample("GatherV2", X, integers(5, 13), const=[1]),
    sample("GatherV2", X, integers(7, 5, 13, dtype="int64"), const=[0]),
    sample("GatherV2", X, integers(11, 7, 13), const=[2], batch_dims=1),
    sample("GatherNd", X, integers(5, 13, 7, 2)),
    *(sample("OneHot", integers(15, 7, 5) - 1, const=(11, 2.0, -1.0), axis=axis) for axis in (-1, 1)),
    *(sample(f"UnsortedSegment{op}", X, integers(4, 7, 5) - 1, const=[5]) for op in ("Sum", "Prod", "Max", "Min")),
    *((f"Segment{op}", lambda x, op=op: call(f"Segment{op}", x, IDS), (X,))
      for op in ("Sum", "Mean", "Max", "Min", "Prod")),
    sample("SegmentSumV2", X, tf.constant(IDS), const=[5]),
    sample("ScatterNd", integers(3, 7, 5, 2), X, const=[[3, 4, 11]]),
    # Linear algebra
    *(sample(op, POSITIVE) for op in (
        "Cholesky", "Lu", "MatrixDeterminant", "LogMatrixDeterminant", "Qr", "MatrixInverse", "SelfAdjointEigV2",
        "Svd", "MatrixSquareRoot")),
    sample("MatrixSolve", POSITIVE, X),
    sample("MatrixTriangularSolve", POSITIVE[0], X, adjoint=True),
    *(sample(op, COMPLEX) for op in ("FFT", "IFFT", "FFT2D", "IFFT2D")),
    sample("RFFT", X, const=[[8]]),
    sample("IRFFT", tf.signal.rfft(X), const=[[10]]),
    sample("RFFT2D", X, const=[[4, 8]]),
    sample("IRFFT2D", tf.signal.rfft2d(X), const=[[5, 10]]),
    sample("MatrixDiagPart", SQUARES),
    sample("MatrixDiagPartV2", SQUARES, const=(0, 0.0)),
    sample("MatrixDiagPartV3", X, const=(0, 0.0)),
    sample("DiagPart", normal(7, 5, 7, 5)),
    sample("MatrixDiag", X),
    sample("MatrixDiagV2", X, const=(0, -1, -1, 0.0)),
    sample("MatrixDiagV3", X, const=(0, -1, -1, 9.0)),
    sample("MatrixSetDiag", SQUARES, normal(7, 5)),
    sample("MatrixSetDiagV2", X, normal(7, 5), const=[0]),
    sample("MatrixSetDiagV3", normal(7, 11, 5), normal(7, 5), const=[0]),
    *(sample("MatrixBandPart", X, const=band) for band in [(-1, 0), (1, 2)]),
    # Neural networks
    *(sample(op, X) for op in ("Softmax", "LogSoftmax")),
    sample("SoftmaxCrossEntropyWithLogits", X[:, 0], tf.nn.softmax(Y[:, 0])),
    sample("SparseSoftmaxCrossEntropyWithLogits", X[:, 0], integers(11, 7)),
    sample("BiasAdd", X, normal(11)),
    sample("BiasAdd", X, normal(5), data_format="NCHW"),
    sample("BiasAddGrad", X),
    *_convolutions("Conv2D", lambda x, k: tf.nn.conv2d(x, k, 2, "SAME"), IMAGES, normal(3, 3, 4, 2)),
    *_convolutions("Conv3D", lambda x, k: tf.nn.conv3d(x, k, [1] * 5, "VALID"), VOLUMES, normal(2, 2, 2, 2, 3), "V2"),
    *_convolutions(
        "DepthwiseConv2dNative", lambda x, k: tf.nn.depthwise_conv2d(x, k, [1] * 4, "SAME"), IMAGES, normal(3, 3, 4, 2)),
    *(sample(op, IMAGES, **_WINDOW) for op in ("AvgPool", "MaxPool")),
    *(sample(op, VOLUMES, **_CUBE) for op in ("AvgPool3D", "MaxPool3D")),
    *(_gradient(f"{op}Grad", lambda x, op=op: call(op, x, **_WINDOW), IMAGES) for op in ("AvgPool", "MaxPool")),
    *(_gradient(f"{op}Grad", lambda x, op=op: call(op, x, **_CUBE), VOLUMES) for op in ("AvgPool3D", "MaxPool3D")),
    *_convolutions(
        "Conv2D", lambda x, k: tf.nn.conv2d(x, k, (3, 1), [[0, 0], [3, 0], [0, 2], [0, 0]]), STRIP, normal(2, 3, 1, 2)),
    *(sample(op, STRIP, **_OVERLAPPING) for op in ("AvgPool", "MaxPool")),
    *(_gradient(f"{op}Grad", lambda x, op=op: call(op, x, **_OVERLAPPING), tf.round(STRIP)) for op in ("AvgPool", "MaxPool")),
    sample("LRN", IMAGES, depth_radius=1),
    _gradient("LRNGrad", lambda x: tf.nn.lrn(x, 1), STRIP),
    sample("SpaceToBatchND", STRIP, const=([3, 2], [[1, 1], [2, 1]])),
    sample("BatchToSpaceND", IMAGES[:6], const=([3, 2], [[4, 1], [0, 1]])),
    *(_gradient(f"{op}Grad", lambda x, op=op: call(op, x, [27, 5], half_pixel_centers=True), STRIP)
      for op in ("ResizeBilinear", "ResizeNearestNeighbor")),
    _gradient("ResizeBilinearGrad", lambda x: call("ResizeBilinear", x, [9, 1]), IMAGES[:1, :1, :1]),
    sample("ResizeBilinear", STRIP[:, :1], const=[[9, 5]]),
    *(sample(op, STRIP, const=[[40, 5]], align_corners=True) for op in ("ResizeBilinear", "ResizeNearestNeighbor")),
    sample("ExtractImagePatches", IMAGES, ksizes=[1, 2, 2, 1], strides=[1] * 4, rates=[1] * 4, padding="SAME"),
    *(sample(op, IMAGES, block_size=2) for op in ("DepthToSpace", "SpaceToDepth")),
    *(sample(op, IMAGES, const=[[9, 9]], half_pixel_centers=True) for op in ("ResizeBilinear", "ResizeNearestNeighbor")),
    # Random numbers, with tiles that start within a block and a counter that carries
    *(_uniform(shape, dtype) for shape in ([7, 8], [1, 11, 5]) for dtype in ("float32", "float64")),
    _uniform([7, 9], "float32", (2**64 - 3, 1)),
    *(_uniform([7, 9], "float32", op=f"Stateless{name}NormalV2") for name in ("Random", "Truncated")),
    _uniform([7, 9], "int32", op="StatelessRandomUniformFullIntV2"),
    _uniform([7, 9], "int32", op="StatelessRandomUniformIntV2", bounds=(-3, 99)),
]  # fmt: skip
