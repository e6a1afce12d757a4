"""The peers that are written in PyTorch: its fused attention, and programs under `torch.compile`."""

import os

from benchmarks.small import WINDOW


def _torch():
    import torch

    torch.set_num_threads(len(os.sched_getaffinity(0)))  # as many as TensorFlow takes
    return torch


def _inference(fn, *arrays):
    torch = _torch()
    tensors = [torch.from_numpy(array).contiguous() for array in arrays]
    return torch.inference_mode()(lambda: fn(*tensors).numpy())


def _compiled(fn, *arrays):
    return _inference(_torch().compile(fn, fullgraph=True, dynamic=False), *arrays)


def _kernel(x, y):
    return (-0.5 * ((x[:, None] - y[None]) ** 2).sum(-1)).exp()


def kernel_matvec(x, y, v):
    return _compiled(lambda x, y, v: _kernel(x, y) @ v, x, y, v)


def kernel_vecmat(x, y, v):
    return _compiled(lambda x, y, v: v @ _kernel(x, y), x, y, v)


def expanded_kernel_matvec(x, y, v):
    def fn(x, y, v):
        return (-0.5 * ((x * x).sum(1)[:, None] + (y * y).sum(1) - 2 * x @ y.T)).exp() @ v

    return _compiled(fn, x, y, v)


def fused_kernel_matvec(x, y, v):
    """With a sum for the product and each coordinate in a row, the compiler makes one vectorised loop."""

    def fn(xs, ys, v):
        squares = sum((xs[k, :, None] - ys[k]) ** 2 for k in range(len(xs)))
        return ((-0.5 * squares).exp() * v).sum(1, keepdim=True)

    return _compiled(fn, x.T, y.T, v.T)


def softmax_mean(x, v):
    return _compiled(lambda x, v: ((0.5 * x).softmax(1) * v).sum(1), x, v)


def product(a, b):
    return _inference(lambda a, b: a @ b, a, b)


def _heads_first(arrays):
    return [array.swapaxes(1, 2).copy() for array in arrays]


def attention(*qkv):
    attend = _torch().nn.functional.scaled_dot_product_attention
    return _inference(lambda *qkv: attend(*qkv, is_causal=True).transpose(1, 2), *_heads_first(qkv))


def attention_grad(*qkv):
    torch = _torch()
    qkv = [torch.from_numpy(array).requires_grad_() for array in _heads_first(qkv)]

    def step():
        loss = torch.nn.functional.scaled_dot_product_attention(*qkv, is_causal=True).square().sum()
        return loss.detach().numpy(), [g.transpose(1, 2).numpy() for g in torch.autograd.grad(loss, qkv)]

    return step


def window_attention(*qkv):
    from torch.nn.attention.flex_attention import create_block_mask, flex_attention

    def is_visible(batch, head, row, column):
        return (row >= column) & (row - column < WINDOW)

    length = qkv[0].shape[1]
    mask = create_block_mask(is_visible, None, None, length, length, device="cpu")
    attend = _compiled(lambda q, k, v: flex_attention(q, k, v, block_mask=mask), *_heads_first(qkv))
    return lambda: attend().swapaxes(1, 2)
