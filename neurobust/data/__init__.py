"""Data modules. Each holds its images as one uint8 tensor and gives batches of floats in [0, 1], NCHW."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)  # the names are in __init__.pyi
