"""The settings of both sides, validated before any process starts."""

from dataclasses import dataclass, fields
from types import SimpleNamespace

from ultralytics.cfg import get_cfg, smart_value
from ultralytics.utils.torch_utils import parse_device

from oblong.errors import OptionError
from oblong.integrations.ultralytics.crops.tile_selection import require_tiled_inference
from oblong.integrations.ultralytics.options import TrainerOptions
from oblong.integrations.ultralytics.settings import Settings, validate_settings

_REJECTED_SETTINGS = frozendict(
    resume="both sides must start from the same weights",
    time="both sides must train for the same number of epochs",
    cfg="pass the file's entries as key=value",
    project="set the output directory with --out",
    name="set the output directory with --out",
)
_SHARED_ONLY_SETTINGS = ("model", "task", "epochs", "close_mosaic", "fraction", "classes", "single_cls", "split")


@dataclass(frozen=True)
class ComparisonSettings:
    """Validated settings.

    Attributes:
        args: The shared settings, with Ultralytics' defaults filled in.
        by_side: For "stock" and "oblong", the Ultralytics settings that the user chose.
        options: The options of oblong's trainer that the user chose.
    """

    args: SimpleNamespace
    by_side: dict[str, dict[str, object]]
    options: dict[str, object]


def resolve_settings(shared: Settings, stock: Settings, oblong: Settings) -> ComparisonSettings:
    """Combine the shared settings with each side's own. Text values are parsed as on Ultralytics' command line."""
    option_names = {option.name for option in fields(TrainerOptions)}
    options = {
        name: smart_value(value) if isinstance(value, str) and name not in ("val", "images") else value
        for name, value in oblong.items()
        if name in option_names
    }
    if options.get("recipe") is True:  # the task's default recipe
        del options["recipe"]
    elif options.get("recipe") is False:
        options["recipe"] = None
    shared = dict(shared)
    if (size := TrainerOptions().merge(options).size) is not None:
        shared["imgsz"] = max(size) if isinstance(size, tuple) else size

    by_side = {}
    for side, extras in (("stock", stock), ("oblong", {k: v for k, v in oblong.items() if k not in option_names})):
        for name in extras.keys() & _SHARED_ONLY_SETTINGS:
            raise OptionError(f"{name} must be the same for both sides. Pass it without --{side}.")
        by_side[side] = settings = validate_settings(shared | dict(extras))
        for name in settings.keys() & _REJECTED_SETTINGS.keys():
            raise OptionError(f"{name}={settings[name]} is not supported in a comparison: {_REJECTED_SETTINGS[name]}.")
        if "tile" in settings:
            require_tiled_inference(f"A comparison with tile={settings['tile']}")
        if "," in parse_device(get_cfg(overrides=settings).device):
            raise OptionError(f"A comparison uses one device, but got device={settings['device']}. Select one GPU.")
    return ComparisonSettings(get_cfg(overrides=validate_settings(shared)), by_side, options)
