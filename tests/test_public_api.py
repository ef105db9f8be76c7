"""What is exported stays for good, so a change here is a decision."""

import re
import subprocess
import sys

import finis
from tests.support import ROOT

EXPORTS = """
    ApiError Blocked Blocker Cache Change Client ConfigError Conflict Context Controller Crd DONE
    Diagnosis Done Error Expired Finalizer FinalizerOwner Forbidden InputError Invalid InvalidSpec
    JobFailed Key Kind Loop LoopContext NamespaceTerminating NotFound NotOwned NotServed Object
    Outcome Ref Refused Remedy Resource Said Selector Stuck Unauthorized Unreachable Unseen Wait
    Watch connect is_builtin_finalizer optional run serve
"""


def test_the_exports_are_these():
    assert sorted(finis.__all__) == EXPORTS.split()
    exported = [getattr(finis, name) for name in finis.__all__]
    errors = [e for e in exported if isinstance(e, type) and issubclass(e, BaseException)]
    assert errors and all(issubclass(error, finis.Error) for error in errors)


def test_declaring_a_controller_imports_no_http_client():
    code = (
        "import sys, runpy; runpy.run_path('examples/buckets.py'); print('aiohttp' in sys.modules)"
    )
    done = subprocess.run([sys.executable, "-c", code], cwd=ROOT, capture_output=True, text=True)
    assert (done.stdout, done.stderr) == ("False\n", "")


def test_every_link_in_the_docs_leads_somewhere():
    pages = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]
    links = [(p, t) for p in pages for t in re.findall(r"\]\((?!https?:)([^)#]+)", p.read_text())]
    assert [(page.name, to) for page, to in links if not (page.parent / to).exists()] == []
    assert set(ROOT.glob("docs/*.md")) <= {ROOT / to for page, to in links if page.parent == ROOT}
