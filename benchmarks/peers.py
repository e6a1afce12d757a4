"""The same results from other libraries, which are all optional.

Each peer takes a workload's arguments as NumPy arrays, puts them in the form that suits it, and returns the
call to time. The call gives its results in the workload's own order and shapes.
"""

from functools import partial

from benchmarks import pytorch


def keops_product(x, y, v):
    from pykeops.numpy import LazyTensor

    kernel = (-0.5 * LazyTensor(x[:, None]).sqdist(LazyTensor(y[None]))).exp()
    return lambda: kernel @ v


def keops_neighbours(metric, queries, points):
    from pykeops.numpy import LazyTensor

    q, p = LazyTensor(queries[:, None]), LazyTensor(points[None])
    distances = q.sqdist(p) if metric == "l2" else (q - p).abs().sum(-1)
    return lambda: distances.argKmin(10, dim=1)


def scikit_neighbours(metric, queries, points):
    from sklearn.neighbors import NearestNeighbors

    metric = {"l2": "euclidean", "l1": "manhattan"}[metric]  # the name "l2" misses its fast path
    search = NearestNeighbors(n_neighbors=10, algorithm="brute", metric=metric, n_jobs=-1).fit(points)
    return lambda: search.kneighbors(queries, return_distance=False)


def faiss_neighbours(metric, queries, points):
    import faiss

    index = faiss.IndexFlat(points.shape[1], {"l2": faiss.METRIC_L2, "l1": faiss.METRIC_L1}[metric])
    index.add(points)
    return lambda: index.search(queries, 10)[1]


def einsum_chain(matrices):
    import opt_einsum

    symbol = opt_einsum.get_symbol
    operands = ",".join(symbol(i) + symbol(i + 1) for i in range(len(matrices)))
    equation = f"{operands}->{symbol(0)}{symbol(len(matrices))}"
    return partial(opt_einsum.contract_expression(equation, *(m.shape for m in matrices)), *matrices)


def numpy_product(a, b):
    return lambda: a @ b


def _neighbours(metric):
    peers = {"FAISS": faiss_neighbours, "scikit-learn": scikit_neighbours, "PyKeOps": keops_neighbours}
    return {library: partial(peer, metric) for library, peer in peers.items()}


COMPILED, FUSED = "torch.compile", "torch.compile, fused by hand"
PEERS = {
    "matrix_chain": {"opt_einsum": einsum_chain},
    "chain": {"opt_einsum": einsum_chain},
    "kernel_matvec": {
        COMPILED: pytorch.kernel_matvec,
        FUSED: pytorch.fused_kernel_matvec,
        "PyKeOps": keops_product,
    },
    "kernel_matvec_f64": {
        COMPILED: pytorch.expanded_kernel_matvec,
        FUSED: pytorch.fused_kernel_matvec,
        "PyKeOps": keops_product,
    },
    "knn_l2": _neighbours("l2"),
    "knn_l1": _neighbours("l1"),
    "attention": {"PyTorch SDPA": pytorch.attention},
    "attention_grad": {"PyTorch SDPA": pytorch.attention_grad},
    "window_attention": {"PyTorch FlexAttention": pytorch.window_attention},
    "long_softmax": {COMPILED: pytorch.softmax_mean},
    "kernel_vecmat": {COMPILED: pytorch.kernel_vecmat},
    "peak_float32": {"NumPy": numpy_product, "PyTorch": pytorch.product},
    "peak_float64": {"NumPy": numpy_product, "PyTorch": pytorch.product},
}
