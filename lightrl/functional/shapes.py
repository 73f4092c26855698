from torch import Tensor


def same_shape(**tensors: Tensor) -> None:
    """[B, T] against [B, T, 1] can broadcast and train on nonsense."""
    if len({tensor.shape for tensor in tensors.values()}) > 1:
        shapes = ", ".join(f"{name} {tuple(tensor.shape)}" for name, tensor in tensors.items())
        raise ValueError(f"These need one shape, got {shapes}")
