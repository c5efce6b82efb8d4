"""Draws users' text, such as class and file names, with a fallback font for each character outside ASCII."""

import functools
import itertools
from pathlib import Path

from PIL import ImageDraw, ImageFont

Font = ImageFont.FreeTypeFont | ImageFont.ImageFont

_BASELINE_OFFSET = 0.9  # below the text's top, as a fraction of the font size


def measure_text(text: str, font_size: int) -> float:
    """Returns the width of `text` in pixels."""
    return sum(font.getlength(segment) for segment, font in _split_by_font(text, font_size))


def draw_text(drawing: ImageDraw.ImageDraw, position: tuple[float, float], text: str, font_size: int) -> None:
    """Draws `text` in black, with its top left corner at `position`."""
    left, top = position
    baseline = top + _BASELINE_OFFSET * font_size  # segments share a baseline, because fonts differ in their ascent
    for segment, font in _split_by_font(text, font_size):
        drawing.text((left, baseline), segment, fill="black", font=font, anchor="ls")
        left += font.getlength(segment)


def _split_by_font(text: str, font_size: int) -> list[tuple[str, Font]]:
    """Returns the consecutive segments of `text`, each with a font that has its characters.

    A character that no font has is replaced by its code point, so that names stay distinguishable.
    """
    if text.isascii():
        return [(text, _load_font(None, font_size))]
    drawable_text = "".join(character if _find_font(character) else f"[U+{ord(character):04X}]" for character in text)
    return [
        ("".join(characters), _load_font(font_path, font_size))
        for font_path, characters in itertools.groupby(drawable_text, key=_find_font)
    ]


@functools.cache
def _find_font(character: str) -> Path | None:
    """Returns the first font file that has `character`, or None."""
    import matplotlib  # slow to import, and needed only for text outside ASCII
    import noto_cjk_sans_otc

    font_paths = (
        Path(matplotlib.get_data_path(), "fonts/ttf/DejaVuSans.ttf"),  # Latin, Greek and Cyrillic
        Path(str(noto_cjk_sans_otc.FONT_PATH)),  # Chinese, Japanese and Korean
    )
    return next((path for path in font_paths if ord(character) in _read_code_points(path)), None)


@functools.cache
def _read_code_points(font_path: Path) -> frozenset[int]:
    from matplotlib.ft2font import FT2Font

    return frozenset(FT2Font(str(font_path)).get_charmap())


@functools.cache
def _load_font(font_path: Path | None, font_size: int) -> Font:
    """Returns the font in `font_path`, or Pillow's default font for None."""
    if font_path is None:
        return ImageFont.load_default(font_size)
    return ImageFont.truetype(font_path, font_size)
