"""Reading a figure."""

from matplotlib.text import Text


def drawn(figure, gid):
    (artist,) = figure.findobj(lambda each: each.get_gid() == gid)
    return artist


def texts(figure):
    """All its text, once drawn. None that holds a dollar sign may be read as mathematics."""
    figure.draw_without_rendering()
    found = figure.findobj(Text)
    assert [each for each in found if "$" in each.get_text() and each.get_parse_math()] == []
    return [each.get_text() for each in found]
