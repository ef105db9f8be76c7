"""Cleaning up after objects that go in spite of a Loop's finalizer.

A DELETE that has read an object without finalizers removes it, even if the server confirms a
finalizer in between (kubernetes/kubernetes#77988). So for as long as such a DELETE may be under
way, the object is "young", and nothing is made for it unless its state is stored outside it.

`ledger` is what a running Loop calls. `youth` knows which objects are young, `departures` deals
with those that went, `history` asks the server how, and `secrets` stores the `entries`.
`late` is for reconciles that outlast the Lease.
`search` reads them from outside, and `home` tells whether they are the controller's own.
"""
