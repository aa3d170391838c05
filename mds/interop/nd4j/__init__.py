"""The files of ND4J, the array library of Deeplearning4j."""

from mds.interop.nd4j.reading import read_nd4j
from mds.interop.nd4j.writing import write_nd4j

__all__ = ["read_nd4j", "write_nd4j"]
