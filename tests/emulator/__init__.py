"""A pretend GPU for machines without one.

shim.h lets g++ compile the kernels' own source and runs it with a fibre for each CUDA thread. driver.py stands in for
the CUDA driver, so the package's real launch path feeds those kernels. This catches wrong logic, missing barriers
and writes past a buffer's end. streams.py models stream order and the rules of graph capture. It says nothing of speed.
"""
