"""Ultralytics' settings: their parsing, and how oblong treats each of them."""

from collections.abc import Mapping
from difflib import get_close_matches
from types import SimpleNamespace
from typing import Any

from ultralytics.cfg import get_cfg, smart_value
from ultralytics.utils import DEFAULT_CFG_DICT

from oblong.errors import OptionError
from oblong.geometry.sizing import Size, validate_size
from oblong.integrations.ultralytics.options import list_option_names
from oblong.validation import validate_int

type Settings = Mapping[str, object]

# Settings of Ultralytics' data pipeline, which oblong implements.
HONORED_SETTINGS = frozenset(
    """
    data split fraction classes single_cls seed batch imgsz rect cache workers epochs time resume multi_scale tile
    mosaic close_mosaic mixup cutmix copy_paste copy_paste_mode degrees translate scale shear perspective
    flipud fliplr bgr hsv_h hsv_s hsv_v overlap_mask mask_ratio cls_pw
    """.split()  # noqa: SIM905
)
# Settings that do not affect the batches of oblong's tasks. Ultralytics' own code applies them.
IRRELEVANT_SETTINGS = frozenset(
    """
    task mode model cfg pretrained cls_remap device project name exist_ok verbose deterministic save save_period
    patience optimizer cos_lr amp profile freeze compile channels_last quantize distill_model dis
    lr0 lrf momentum weight_decay warmup_epochs warmup_momentum warmup_bias_lr nbs
    box cls dfl pose kobj rle angle dlog dgrad dlam dropout auto_augment erasing
    val save_json conf iou max_det dnn plots nms tile_overlap
    source vid_stride stream_buffer visualize augment agnostic_nms retina_masks embed tracker
    show save_frames save_txt save_conf save_crop show_labels show_conf show_boxes line_width
    format optimize dynamic simplify opset workspace
    """.split()  # noqa: SIM905
)


def validate_settings(settings: Settings) -> dict[str, Any]:
    """Return Ultralytics `settings` with their text values parsed. This does not initialize a device."""
    parsed = {name: smart_value(value) if isinstance(value, str) else value for name, value in settings.items()}
    for name, value in parsed.items():
        if name in ("data", "save_dir"):
            raise OptionError(f"{name}={value} is not accepted. Pass DATA first, and the output directory as --out.")
        if name not in DEFAULT_CFG_DICT and name != "tile":  # oblong's trainers take `tile` with any release
            suggestions = " or ".join(get_close_matches(name, DEFAULT_CFG_DICT))
            fix = f"Did you mean {suggestions}?" if suggestions else "`yolo cfg` lists them."
            if name in list_option_names():
                fix = "It is an option of oblong; --help lists the flags for those."
            raise OptionError(f"{name!r} is not an Ultralytics setting. {fix}")
        if name == "epochs":
            validate_int(name, value)
        if name == "imgsz" and value != -1 and not get_fixed_size(value):
            validate_int(name, value)
    try:
        get_cfg(overrides={name: parsed[name] for name in parsed.keys() & DEFAULT_CFG_DICT})
    except (TypeError, ValueError) as error:
        raise OptionError(str(error).strip()) from error
    return parsed


def is_user_setting(overrides: Settings, name: str) -> bool:
    """Return whether the user chose the value of `name` in `overrides`."""
    # A complete set of settings, from a cfg file or a launcher, repeats defaults that the user did not choose.
    is_complete = DEFAULT_CFG_DICT.keys() - {"cfg"} <= overrides.keys()
    return (value := overrides.get(name)) is not None and not (is_complete and value == DEFAULT_CFG_DICT[name])


def get_loader_settings(overrides: Settings) -> dict[str, object]:
    """Return `cache` and `workers` if the user set them in `overrides`. Ultralytics' defaults are slower."""
    values = {name: overrides[name] for name in ("cache", "workers") if is_user_setting(overrides, name)}
    return {name: value.lower() if isinstance(value, str) else value for name, value in values.items()}


def get_fixed_size(imgsz: object) -> Size | None:
    """Return `imgsz` as (height, width) if it is a pair, and otherwise None."""
    if isinstance(imgsz, list | tuple) and len(imgsz) > 2:
        raise OptionError(f"imgsz must be one number or (height, width), not {imgsz!r}.")
    size = validate_size(imgsz) if isinstance(imgsz, list | tuple) and len(imgsz) > 1 else None
    return size if isinstance(size, tuple) else None


def list_unclassified_settings() -> list[str]:
    """Return the settings of the installed Ultralytics that are newer than this release of oblong."""
    return sorted(DEFAULT_CFG_DICT.keys() - HONORED_SETTINGS - IRRELEVANT_SETTINGS)


def format_unclassified_settings(args: SimpleNamespace) -> list[str]:
    """Return a warning for each unclassified setting that `args` changes from its default."""
    return [
        f"{name}={value} is newer than this release of oblong. It has no effect if it controls data loading."
        for name in list_unclassified_settings()
        if (value := getattr(args, name, DEFAULT_CFG_DICT[name])) != DEFAULT_CFG_DICT[name]
    ]
