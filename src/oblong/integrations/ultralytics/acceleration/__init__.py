"""Faster training calls: CUDA graphs, a static loss, the choice of canvases, and cheaper checkpoints."""
