"""Which of several installations of one controller an object belongs to.

Whoever added the finalizer finishes, even after a label has changed. So a controller with `when`
says on the object that it was the one, and the others go by that.
"""

from __future__ import annotations

from collections.abc import Callable

import msgspec

from finis._base.errors import InputError
from finis._base.objects import Object
from finis._base.selectors import Selector


class Installation(msgspec.Struct, frozen=True, omit_defaults=True):
    # Its `when`: a selector, or the fingerprint of a predicate.
    selector: str = ""
    predicate: str = ""
    # The Lease that it was told to take. Two that run side by side cannot share one.
    lease: str = ""
    uid: str = ""

    def text_for(self, obj: Object) -> str | None:
        if not (self.selector or self.predicate):
            return None
        return msgspec.json.encode(msgspec.structs.replace(self, uid=obj.uid)).decode()


def is_anothers(
    obj: Object, text: str | None, me: Installation, matches: Callable[[Object], bool]
) -> bool:
    """`text` is the annotation of the installation that added the object's finalizers."""
    if text is None or not (me.selector or me.predicate):
        return False
    try:
        other = msgspec.json.decode(text, type=Installation)
        selector = Selector(other.selector)
    except (msgspec.DecodeError, InputError):
        return False
    if other.uid != obj.uid or (me.lease and other.lease == me.lease):
        return False
    apart = bool(me.lease and other.lease)
    if (other.selector, other.predicate) == (me.selector, me.predicate):
        # A copy, unless the predicate depends on something that its fingerprint does not show.
        return bool(other.predicate) and apart and not matches(obj)
    if not matches(obj):
        return True
    # Both choose it, so this is no split: `when` was edited.
    return apart if other.predicate else not selector.matches(obj.labels)
