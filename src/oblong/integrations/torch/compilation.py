"""`torch.compile` on a plan's shapes."""

import torch

from oblong.planning.plan import BasePlan


def allow_recompiles(plan: BasePlan) -> None:
    """Raise torch's recompile limits, so that `torch.compile` never falls back to eager mode on these shapes."""
    config = torch._dynamo.config
    min_limit = 2 * len(plan.batch_shapes) + 8  # in training and evaluation mode, with room for the user's own
    config.recompile_limit = max(config.recompile_limit, min_limit)
    config.accumulated_recompile_limit = max(config.accumulated_recompile_limit, min_limit)
