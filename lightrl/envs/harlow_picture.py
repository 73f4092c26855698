"""Drawing the Harlow task."""

import colorsys

import numpy as np

_CELL = 40


def harlow_picture(view: np.ndarray, won: np.ndarray, trials: int) -> np.ndarray:
    """The mark is a cross, and an object a disc whose colour follows its id. `won` has the finished trials."""
    from PIL import Image, ImageDraw

    image = Image.new("RGB", (len(view) * _CELL, 3 * _CELL), "#14181d")
    draw, middle = ImageDraw.Draw(image), len(view) * _CELL // 2
    for cell, content in enumerate(view.tolist()):
        left, top = cell * _CELL, _CELL
        draw.rectangle((left + 1, top + 1, left + _CELL - 2, top + _CELL - 2), "#272e37")
        if content == 1:
            draw.rectangle((left + 8, top + 18, left + 31, top + 21), "white")
            draw.rectangle((left + 18, top + 8, left + 21, top + 31), "white")
        elif content:
            colour = colorsys.hsv_to_rgb(content * 618.034 % 1, 0.7, 255)  # near ids get far hues
            draw.ellipse((left + 5, top + 5, left + 34, top + 34), tuple(map(round, colour)))
    draw.polygon([(middle, 2 * _CELL + 6), (middle - 12, 2 * _CELL + 28), (middle + 12, 2 * _CELL + 28)], "white")
    for trial in range(trials):
        left = round(middle + (pitch := min(24, (2 * middle - 16) / trials)) * (trial - trials / 2) + 5)
        draw.ellipse(
            (left, 13, left + min(13, pitch), 26),
            "#3a434f" if trial >= len(won) else "#3ecf6e" if won[trial] else "#e5484d",
        )
    return np.asarray(image)
