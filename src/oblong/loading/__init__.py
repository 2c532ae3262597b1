"""Batch loading: samples each step's layout, decodes and caches the images, and renders them on threads."""
