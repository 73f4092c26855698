"""SimBa's residual network: Lee et al. (2025), https://arxiv.org/abs/2410.09754."""

from gymnasium import Space
from gymnasium.spaces import Dict
from torch import Tensor, nn

from lightrl.config import checks
from lightrl.config.configurable import Configurable
from lightrl.envs.history import image_layout
from lightrl.networks.encoders import SpaceEncoder
from lightrl.networks.layers import mlp


class SimBa(Configurable):
    """An `encoder`: a linear map, residual blocks and a last LayerNorm. It turns `normalize_observations` on.

    Args:
        width: of its features. A block is four times as wide inside.
        blocks: how many.
    """

    def __init__(self, width: int = 128, blocks: int = 1) -> None:
        self.width, self.blocks = checks.whole("width", width), checks.whole("blocks", blocks)

    def __call__(self, space: Space) -> nn.Module:
        leaves = dict(space.spaces) if isinstance(space, Dict) else {"": space}
        first = SpaceEncoder(leaves, {name for name, leaf in leaves.items() if image_layout(leaf) in ("chw", "hwc")})
        blocks = (_Residual(self.width) for _ in range(self.blocks))
        return nn.Sequential(
            first, nn.Linear(first.count_features(leaves), self.width), *blocks, nn.LayerNorm(self.width)
        )


class _Residual(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm, self.layers = nn.LayerNorm(width), mlp(width, (4 * width,), width)

    def forward(self, x: Tensor) -> Tensor:
        return x + self.layers(self.norm(x))
