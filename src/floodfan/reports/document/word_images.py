"""The figures of a document, as PNG images for print."""

import io

from matplotlib.text import Text
from PIL import Image

from floodfan.reports.document.blocks import Picture
from floodfan.reports.document.markup import sanitize_text
from floodfan.reports.drawing.matplotlib_figure import find_chinese_font, render_figure
from floodfan.utils.messages import get_language, using_language

_PRINT_DPI = 220
_MIN_TEXT_SCALE = 0.8  # of a figure's text on paper, which makes 10 pt text 8 pt


def get_figure_language() -> str:
    """Return the caller's language, or English if no installed font can draw Chinese."""
    return get_language() if find_chinese_font() else "en"


def render_png(picture: Picture, width_in: float) -> io.BytesIO:
    """Return the image of `picture`, to be printed `width_in` wide."""
    with using_language(get_figure_language()):
        chart = picture.plot()
    chart.width_in = min(chart.width_in, width_in / _MIN_TEXT_SCALE)
    figure = render_figure(chart)
    for text in figure.findobj(Text):
        text.set_text("\n".join(map(sanitize_text, text.get_text().split("\n"))))
    uncompressed = io.BytesIO()
    figure.savefig(uncompressed, format="tiff", dpi=_PRINT_DPI * width_in / figure.get_figwidth(), facecolor="white")
    # A palette makes line art a third of the size.
    compressed = io.BytesIO()
    with Image.open(uncompressed) as image:
        image.convert("RGB").quantize(method=Image.Quantize.MEDIANCUT).save(compressed, "png")
    return compressed
