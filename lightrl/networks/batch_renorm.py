"""Batch renormalisation: Ioffe (2017), https://arxiv.org/abs/1702.03275."""

import torch
from torch import Tensor, nn

from lightrl.distributed import collectives


class BatchRenorm(nn.Module):
    """Over [..., size]. It is plain batch normalisation for its first `warmup` batches."""

    mean: Tensor
    var: Tensor
    batches: Tensor

    def __init__(self, size: int, momentum: float = 0.01, eps: float = 1e-3, warmup: int = 100_000) -> None:
        super().__init__()
        self.momentum, self.eps, self.warmup = momentum, eps, warmup
        self.weight, self.bias = nn.Parameter(torch.ones(size)), nn.Parameter(torch.zeros(size))
        self.register_buffer("mean", torch.zeros(size))
        self.register_buffer("var", torch.ones(size))
        self.register_buffer("batches", torch.zeros((), dtype=torch.int64))

    def forward(self, x: Tensor) -> Tensor:
        deviation = (self.var + self.eps).sqrt()
        if not self.training:
            return torch.addcmul(self.bias, x - self.mean, self.weight / deviation)
        rows = x.flatten(0, -2).float()
        with torch.no_grad():
            mean = rows.mean(0)
            var, is_warm = (rows - mean).square().mean(0), self.batches >= self.warmup
            ratio = ((var + self.eps).sqrt() / deviation).clamp(1 / 3, 3).where(is_warm, 1.0)
            shift = ((mean - self.mean) / deviation).clamp(-5, 5).where(is_warm, 0.0)
            collectives.average([mean, var])
            self.batches.add_(1)
            share = (1 / self.batches).clamp(min=self.momentum)  # so that nothing remains of the first values
            self.mean.lerp_(mean, share)
            self.var.lerp_(var, share)
        scale, bias = self.weight * ratio, self.bias + self.weight * shift
        return torch.batch_norm(rows, scale, bias, None, None, True, 0.0, self.eps, False).view(x.shape)
