"""The examples in the docs, for the tests that run them."""

import re

from tests.support.command import ROOT


def blocks(page, language):
    """The fenced blocks of one language in a page, such as `docs/tutorial.md`."""
    return re.findall(rf"^```{language}\n(.*?)^```", (ROOT / page).read_text(), re.S | re.M)
