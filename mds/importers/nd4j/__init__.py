"""The files of ND4J, the array library of Deeplearning4j."""
