"""Costs, each with its gradient and its Gauss-Newton or Fisher matrix."""
