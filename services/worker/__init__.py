"""Weights, KV tensors, graphs and sampling."""
