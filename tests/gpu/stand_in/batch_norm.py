"""The five kernels of torch's SyncBatchNorm, which exist for CUDA only, from their definitions."""

import torch

_library = torch.library.Library("aten", "IMPL")


def _spread(values, x):
    return values.view(-1, *[1] * (x.dim() - 2))


def _others(x):
    return [0, *range(2, x.dim())]


def batch_norm_stats(x, eps):
    variance, mean = torch.var_mean(x.float(), _others(x), correction=0)
    return mean, (variance + eps).rsqrt()


def batch_norm_gather_stats_with_counts(
    x, means, invstds, running_mean, running_var, momentum, eps, counts
):
    total, shares = counts.sum(), (counts / counts.sum())[:, None]
    # As in the kernel, which divides by the count so far.
    mean = (means * shares).sum(0) * (counts[0] / counts[0])
    variance = ((invstds**-2 - eps + (means - mean) ** 2) * shares).sum(0)
    if running_mean is not None:
        running_mean.lerp_(mean, momentum)
        running_var.lerp_(variance * total / (total - 1), momentum)
    return mean, (variance + eps).rsqrt()


def batch_norm_elemt(x, weight, bias, mean, invstd, eps):
    y = (x - _spread(mean, x)) * _spread(invstd if weight is None else invstd * weight, x)
    return (y if bias is None else y + _spread(bias, x)).to(x.dtype)


def batch_norm_backward_reduce(gradient, x, mean, invstd, weight, *needed):
    total = gradient.float().sum(_others(x))
    moment = (gradient * (x - _spread(mean, x))).sum(_others(x))
    return total, moment, moment * invstd, total.clone()


def batch_norm_backward_elemt(gradient, x, mean, invstd, weight, total, moment, counts):
    tilt = (x - _spread(mean, x)) * _spread(invstd**2 * moment, x)
    centred = gradient - (_spread(total, x) + tilt) / counts.sum()
    return (centred * _spread(invstd if weight is None else invstd * weight, x)).to(x.dtype)


def install():
    for name, kernel in globals().items():
        if name.startswith("batch_norm_"):
            _library.impl(name, kernel, "CPU")
