"""Finding a model's recipe for pictures: from its processor, or from what the user says."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from matloom.data.picture_recipe import (
    BILINEAR,
    CHANNELS_FIRST,
    CHANNELS_LAST,
    FLAT,
    PictureRecipe,
    check_pixel_scale,
)
from matloom.support.errors import MatloomError

#: The heights and widths of the pictures on which a recipe must equal its processor.
_TRIED_SIZES = ((375, 500), (641, 427), (97, 131), (300, 1201))
#: ImageNet's convention: resize to 256, and crop 224.
_USUAL_SHARE = 224 / 256


def recipe_of(processor: Any) -> PictureRecipe | None:
    """Return the recipe that gives what an image processor of transformers gives, if one does.

    The same settings mean different things to different processors, so each reading is tried.
    """
    from PIL import Image

    random = np.random.default_rng(0)
    noises = (random.integers(256, size=(*size, 3), dtype=np.uint8) for size in _TRIED_SIZES)
    pictures = list(map(Image.fromarray, noises))
    try:
        results = [dict(processor(picture, return_tensors="pt")) for picture in pictures]
        wanted = [result.pop("pixel_values")[0].numpy() for result in results]
        masks = [result.pop("pixel_mask") for result in results if "pixel_mask" in result]
        if any(results) or not all(mask.all() for mask in masks):
            return None
        settings = processor.to_dict()
        readings = _readings_of_timm if "data_config" in settings else _readings
        for recipe in readings(settings, wanted[0].shape[1:]):
            grey_level = 1 / 255 / max(recipe.deviation)
            pairs = zip(map(recipe, pictures), wanted, strict=True)
            if all(x.shape == y.shape and np.abs(x - y).max() <= grey_level for x, y in pairs):
                return replace(recipe, has_mask=bool(masks))
    except (MatloomError, LookupError, TypeError, ValueError):  # It is of another kind.
        pass
    return None


def _readings(settings: dict[str, Any], size: tuple[int, int]) -> Iterator[PictureRecipe]:
    normalizes = settings.get("do_normalize")
    mean = np.broadcast_to(settings["image_mean"] if normalizes else 0, 3)
    deviation = np.broadcast_to(settings["image_std"] if normalizes else 1, 3)
    top = 255 * (settings["rescale_factor"] if settings.get("do_rescale") else 1)
    plain = PictureRecipe(
        size,
        tuple((mean / top).tolist()),
        tuple((deviation / top).tolist()),
        resized=size,
        keeps_shape=False,
        filter=int(settings.get("resample", BILINEAR)),
        is_reversed=bool(settings.get("do_flip_channel_order")),
    )
    yield plain
    stated = settings["size"]
    if stated.get("height"):
        yield replace(plain, resized=(stated["height"], stated["width"]))
    if edge := stated.get("shortest_edge"):
        if longest := stated.get("longest_edge"):
            square = edge, edge
            yield replace(
                plain, size=square, resized=square, keeps_shape=True, longest_side=longest
            )
        for share in (1, settings.get("crop_pct") or _USUAL_SHARE):
            yield replace(plain, resized=(int(edge / share),) * 2, keeps_shape=True)


def _readings_of_timm(settings: dict[str, Any], size: tuple[int, int]) -> Iterator[PictureRecipe]:
    from PIL import Image

    stated = settings["data_config"]
    height, width = (int(side / stated["crop_pct"]) for side in size)
    yield PictureRecipe(
        size,
        tuple(map(float, stated["mean"])),
        tuple(map(float, stated["std"])),
        resized=(height, width),
        keeps_shape=stated["crop_mode"] != "squash",
        filter=int(Image.Resampling[stated["interpolation"].upper()]),
        rounds_margin=True,
    )


def recipe_for(
    size: tuple[int, int],
    mean: Sequence[float],
    deviation: Sequence[float],
    accepts: Callable[[tuple[int, ...]], bool],
) -> PictureRecipe:
    """Return the recipe with the first layout, in colour or else grey, that a model accepts."""
    if not {len(mean), len(deviation)} <= {1, 3}:
        raise MatloomError("--mean and --std each take one number, or three: red, green and blue.")
    check_pixel_scale(mean, deviation)
    tried = []
    for layout in (CHANNELS_FIRST, CHANNELS_LAST, FLAT):
        for channels in (3, 1) if len(mean) == len(deviation) == 1 else (3,):
            means, deviations = (np.broadcast_to(x, channels).tolist() for x in (mean, deviation))
            recipe = PictureRecipe(size, tuple(means), tuple(deviations), size, layout=layout)
            if accepts(recipe.shape):
                return recipe
            tried.append(str(recipe.shape))
    raise MatloomError(
        f"The model takes no picture of {size[0]} by {size[1]}, in any of the shapes "
        f"{', '.join(tried)}. Check --picture-size."
    )
