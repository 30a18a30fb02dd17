"""Models of timm, torchvision and transformers, and the normalisation that any model expects."""

from neurobust.stock.pretrained import Pretrained

__all__ = ["Pretrained"]
