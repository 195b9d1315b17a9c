"""Computes classification metrics, and the confidence interval of any metric."""
