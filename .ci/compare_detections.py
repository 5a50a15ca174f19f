"""Check that the output of examples/onnx_predict.py has the rows of a file that `seld predict` wrote."""

import sys

import numpy as np

expected, actual = np.loadtxt(sys.argv[1], delimiter=",")[:, [0, 1, 3, 4, 5]], np.loadtxt(sys.argv[2], delimiter=",")
match_count = sum(np.abs(actual - row).max(1).min() < 0.01 for row in expected)
print(f"{match_count} of {len(expected)} expected rows are among the {len(actual)} of the example.")
# Rounding may move a few rows across the threshold.
sys.exit(0 if match_count >= 0.995 * max(len(expected), len(actual)) else 1)
