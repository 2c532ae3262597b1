"""A training step that replays CUDA graphs: one forward and one backward graph for each batch shape."""
