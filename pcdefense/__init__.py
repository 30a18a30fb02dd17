"""A predictive-coding network as a purifier in front of any classifier (Ganjidoost and Orchard)."""

from pcdefense.pcnet import PCnet
from pcdefense.purifier import PCnetPurifier

__all__ = ["PCnet", "PCnetPurifier"]
