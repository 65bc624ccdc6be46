"""Data sets: registered builders that return `Data`."""

from dpkfc.data.types import Data, DataRequest, Pixels, Split, Tokens

__all__ = ["Data", "DataRequest", "Pixels", "Split", "Tokens"]
