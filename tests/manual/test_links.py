import re

from tests.support import ROOT


def test_every_link_in_the_docs_leads_somewhere():
    pages = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]
    links = [(p, t) for p in pages for t in re.findall(r"\]\((?!https?:)([^)#]+)", p.read_text())]
    assert [(page.name, to) for page, to in links if not (page.parent / to).exists()] == []
    assert set(ROOT.glob("docs/*.md")) <= {ROOT / to for page, to in links if page.parent == ROOT}
