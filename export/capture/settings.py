"""Fixing a model's settings at export, so that a trace can follow its branches on them."""

import torch

from .batches import Calibration
from .standin import Flat


def fix_settings(flat: Flat, calibration: Calibration) -> bool:
    """Make Python numbers of the arguments that hold the same one integer in every batch.

    Tell whether there were any, and the model runs with them. It must keep one tensor.
    """
    first, *others = calibration.batches
    settings = [
        name
        for name, x in first.items()
        if name in calibration.parameters and x.numel() == 1 and not x.is_floating_point()
        if all(torch.equal(batch[name], x) for batch in others)
    ]
    if not 0 < len(settings) < len(first):
        return False
    for name in settings:
        calibration.fix(name, first[name].item())
        for batch in calibration.batches:
            del batch[name]
    flat.names, flat.form = list(first), calibration.form
    try:
        flat.run(first)
    except Exception:  # the model's own code
        return False
    return True
