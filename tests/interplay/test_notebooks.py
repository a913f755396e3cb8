"""In a notebook, users' text stays text."""

from html.parser import HTMLParser

import pytest

import bayesdsl as bd
from bayesdsl import dist

NAME, LABEL = "<script>a</script>", '<img src="x"> & $b$'


def tags_and_text(shown):
    parser, tags, text = HTMLParser(), set(), []
    parser.handle_starttag, parser.handle_data = lambda tag, _: tags.add(tag), text.append
    parser.feed(shown._repr_html_())
    return tags, "".join(text)


@pytest.mark.slow
def test_names_and_labels_are_escaped_and_a_large_site_is_cut():
    @bd.model
    def effects():
        bd.index("group", [LABEL, *(f"g{k}" for k in range(400))])
        bd.sample(NAME, dist.Normal(), dims="group")

    fit = bd.fit(effects(), seed=0)
    decision = bd.decide(fit, lambda draw, k: k * draw[NAME][0] ** 2, {LABEL: 1, NAME: 2})
    for shown in (effects(), bd.plan(effects()), fit, bd.simulate(effects(), draws=10), decision):
        tags, text = tags_and_text(shown)
        assert not tags & {"script", "img"}
        assert NAME in text
    assert f"{NAME}[{LABEL}]" in tags_and_text(fit)[1]
    assert len(fit._repr_html_()) < 5000
