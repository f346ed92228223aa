"""The colours in which viewers should show an image's channels."""

import bisect
import re

from fmdscale.io.writers.image_info import Channel

_BLUE, _CYAN, _GREEN, _YELLOW, _RED, _MAGENTA, _WHITE = (
    "0000FF",
    "00FFFF",
    "00FF00",
    "FFFF00",
    "FF0000",
    "FF00FF",
    "FFFFFF",
)
_BY_EMISSION = ((470, 500, 545, 570, 650), (_BLUE, _CYAN, _GREEN, _YELLOW, _RED, _MAGENTA))  # nanometres, and between
_BY_NAME = {
    _MAGENTA: "cy5|cy7|far.?red|6[34][0-9]",
    _BLUE: "dapi|hoechst|bfp|blue|405",
    _CYAN: "cfp|cyan",
    _GREEN: "gfp|fitc|gcamp|green|488",
    _YELLOW: "yfp|venus|yellow",
    _RED: "rfp|tritc|cherry|tomato|cy3|red|5[569][1458]",
    _WHITE: r"\b(dic|bf|phase|bright.?field|trans\w*)\b",
}
_OTHERS = (_GREEN, _MAGENTA, _CYAN, _YELLOW, _RED, _BLUE)


def known_colour(channel: Channel) -> str | None:
    """As ``RRGGBB``: the recorded one, or else that of its emission or of the dye that it is named after."""
    if channel.colour:
        return channel.colour.removeprefix("#")
    if channel.emission:
        return _BY_EMISSION[1][bisect.bisect(_BY_EMISSION[0], channel.emission)]
    return next((colour for colour, dyes in _BY_NAME.items() if re.search(dyes, channel.name, re.IGNORECASE)), None)


def display_colours(channels: list[Channel]) -> list[str]:
    """One for each channel. Those without a known colour get ones that the others do not have."""
    known = list(map(known_colour, channels))
    free = [_WHITE] if len(channels) == 1 else [colour for colour in _OTHERS if colour not in known] or _OTHERS
    unknown = [i for i, colour in enumerate(known) if colour is None]
    return [colour or free[unknown.index(i) % len(free)] for i, colour in enumerate(known)]
