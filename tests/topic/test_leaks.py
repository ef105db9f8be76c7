"""No topic leaks, and no wrong one is deleted."""

import re
import shlex

from tests.support import eventually, new_namespace, unique
from tests.topic.pubsub import PROJECT
from tests.topic.site import FINALIZER, Site

OLD_FINALIZER = "cloud-run-events-pubsub-topic-controller"


def test_the_finalizer_and_the_record_come_before_the_topic(site, google, proxy):
    site.secret()
    site.topic("orders")
    finalizer = proxy.fail(403, times=None, verb="patch", resource="topics", where=adds_finalizer)
    record = proxy.fail(403, times=None, subresource="status")
    with site.controller(kubeconfig=proxy.kubeconfig), google.fail(None, "PUT") as creating:
        for refusal in (finalizer, record):
            eventually(lambda refusal=refusal: refusal.hits >= 2)
            assert google.count(path="/v1/") == 0
            refusal.release()
        eventually(lambda: creating.hits)
        topic = site.shows("orders", "TopicExists", "Unknown", "Creating")
        assert topic["metadata"]["finalizers"] == [FINALIZER]
        assert (topic["status"]["projectId"], topic["status"]["topicId"]) == (PROJECT, "orders")
        site.delete("orders")
        creating.released.set()
        site.gone("orders")
    assert google.count("DELETE") == 1 and google.topics == set()


def adds_finalizer(request):
    return FINALIZER.encode() in request.body


def test_topics_deleted_right_after_they_are_made(site, google):
    site.secret()
    with site.controller() as controller:
        controller.wait_for("started")
        # Each is deleted a little later in its life than the one before.
        for step in range(8):
            site.topic(name := f"brief-{step}")
            for _ in range(step * 2):
                site.get(name)
            site.delete(name)
        site.topic("last")
        site.shows("last", "TopicExists", "True")
        site.delete("last")
        eventually(lambda: site.list("topics") == [] and google.topics == set())
        eventually(lambda: "finalizers" not in site.get("google-cloud-key", "secrets")["metadata"])


def test_the_namespace_is_deleted_secret_and_all(site, google):
    site.secret()
    with site.controller() as controller:
        for name in ("one", "two"):
            site.topic(name)
            site.shows(name, "TopicExists", "True")
        controller.kill()
    site.delete_namespace()
    eventually(lambda: site.get("google-cloud-key", "secrets")["metadata"].get("deletionTimestamp"))
    with site.controller():
        with google.fail(503, "DELETE", "/two"):
            site.gone("one")
            site.shows("two", "TopicExists", "False", "DeleteFailed", "503 UNAVAILABLE")
            assert site.get("google-cloud-key", "secrets")
        eventually(site.namespace_is_gone)
    assert google.topics == set()


def test_the_spec_is_edited(site, google):
    edits = {
        "to-delete": ("CreateNoDelete", "CreateDelete"),
        "to-keep": ("CreateDelete", "CreateNoDelete"),
        "adopted": ("NoCreateNoDelete", "CreateDelete"),
        "disowned": ("CreateDelete", "NoCreateNoDelete"),
    }
    site.secret()
    site.secret("old")
    site.secret("new", google.key(project_id="elsewhere"))
    google.add("adopted")
    google.add("moved", "elsewhere")
    with site.controller():
        site.topic("moved", project=None, secret={"name": "old"})
        for name, (policy, _) in edits.items():
            site.topic(name, policy)
        for name, (_, policy) in edits.items():
            site.shows(name, "TopicExists", "True")
            site.patch(name, {"spec": {"propagationPolicy": policy}})
        site.shows("moved", "TopicExists", "True")
        site.patch("moved", {"spec": {"secret": {"name": "new"}}})
        site.delete("old", "secrets")
        site.gone("old", "secrets")
        for name in [*edits, "moved"]:
            eventually(lambda name=name: site.get(name)["status"].get("observedGeneration") == 2)
            held = FINALIZER in site.get(name)["metadata"].get("finalizers", [])
            assert held == (name != "disowned")
            site.delete(name)
        eventually(lambda: site.list("topics") == [])
        eventually(lambda: not any(s["metadata"].get("finalizers") for s in site.list("secrets")))
    kept = {f"projects/{PROJECT}/topics/{name}" for name in ("to-keep", "disowned")}
    assert google.topics == {*kept, "projects/elsewhere/topics/moved"}


def test_pubsub_is_down_for_a_while(site, google):
    site.secret()
    with site.controller():
        with google.fail(503):
            site.topic("orders")
            site.shows("orders", "TopicExists", "False", "CreateFailed", "503 UNAVAILABLE")
        site.shows("orders", "TopicExists", "True")
        with google.fail(0) as outage:
            site.delete("orders")
            site.shows("orders", "TopicExists", "False", "DeleteFailed", "cannot delete")
            eventually(lambda: outage.hits >= 3)
            assert site.get("orders") and google.has("orders")
            google.tokens.clear()
        site.gone("orders")
    assert not google.has("orders")


def test_where_cleanup_cannot_go_on_why_says_what_to_do(site, google):
    site.secret()
    with site.controller(), google.fail(403, "DELETE"):
        site.topic("orders")
        site.topic("keyless", secret={"name": "absent"})
        site.shows("orders", "TopicExists", "True")
        site.shows("keyless", "TopicExists", "False")
        site.delete("keyless")
        site.gone("keyless")  # It created nothing, so it needs no key to go.
        site.delete("orders")
        site.shows("orders", "TopicExists", "False", "DeleteFailed", "403 PERMISSION_DENIED")
        said = site.why("orders")
        assert "403 PERMISSION_DENIED" in said
        site.plane.kubectl(*shlex.split(re.search(r"kubectl (-n \S+ patch .*?}}')", said)[1]))
        site.gone("orders")
    assert google.has("orders")


def test_a_topic_that_another_topic_names_stays_until_the_last_goes(site, google):
    other = Site(site.plane, new_namespace(site.plane), google)
    shared = unique("shared")
    site.secret()
    other.secret()
    site.topic("first", topic=shared)
    site.topic("namesake", topic=shared, project="elsewhere")
    with site.controller():
        for name in ("first", "namesake"):
            site.shows(name, "TopicExists", "True")
        # Its project is its key's, which nobody knows before its first pass.
        other.topic("second", topic=shared, project=None)
        site.delete("first")
        site.shows("first", "finis.dev/topic", "False", saying="second is new")
        with other.controller():
            site.gone("first")
            site.event("first", "Normal", "DeleteSkipped", f"{other.namespace}/second names it")
            assert google.count("DELETE") == 0
            other.delete("second")
            other.gone("second")
    assert google.topics == {f"projects/elsewhere/topics/{shared}"}


def test_a_topic_is_neither_left_to_a_keyless_topic_nor_deleted_under_a_number(site, google):
    shared = unique("shared")
    site.secret()
    with site.controller():
        site.topic("first", topic=shared)
        site.topic("keyless", topic=shared, secret={"name": "absent"})
        site.topic("numbered", "NoCreateNoDelete", topic=shared, project="123456789012")
        site.shows("first", "TopicExists", "True")
        for name in ("keyless", "numbered"):
            site.shows(name, "TopicExists", "False")
        site.delete("first")
        for name in ("keyless", "numbered"):
            site.shows("first", "finis.dev/topic", "False", saying=f"/{name} ")
            assert google.has(shared)
            site.delete(name)
        site.gone("first")
    assert not google.has(shared)


def test_deletions_list_the_topics_once_unless_the_watch_lags(site, google, proxy):
    def everywhere(request):
        return request.resource == "topics" and not request.namespace

    shared = unique("shared")
    site.secret()
    with site.controller(kubeconfig=proxy.kubeconfig):
        for name in ("one", "two", "three"):
            site.topic(name)
            site.shows(name, "TopicExists", "True")
            site.delete(name)
            site.gone(name)
        assert proxy.count(verb="list", where=everywhere) == 1
        with proxy.hold_watches(where=everywhere):
            for name in ("leaving", "staying"):
                site.topic(name, topic=shared)
                site.shows(name, "TopicExists", "True")
            site.delete("leaving")
            site.gone("leaving")
    assert google.has(shared)


def test_a_create_that_timed_out_is_waited_for_and_a_cancelled_delete_is_retried(site, google):
    late = {"error": {"status": "DEADLINE_EXCEEDED"}}
    site.secret()
    with site.controller() as controller:
        with google.fail(504, "PUT", times=1, body=late):
            site.topic("late")
            site.shows("late", "TopicExists", "True")
        with google.fail(499, "DELETE", times=1, body={"error": {"status": "CANCELLED"}}):
            site.delete("late")
            site.shows("late", "finis.dev/topic", "False", saying="may still land")
        assert not google.has("late") and "Blocked" not in controller.output


def test_the_originals_finalizer_is_taken_over_and_others_keep_their_order(site, google):
    site.secret()
    others = ["z.example/last", "a.example/first"]
    for name in ("live", "leaving"):
        google.add(name)
        site.topic(name, finalizers=[others[0], OLD_FINALIZER, others[1]])
        site.patch(f"{name}/status", {"status": {"topicId": name}})
    site.delete("leaving")

    def finalizers(name):
        return site.get(name)["metadata"]["finalizers"]

    with site.controller():
        site.shows("live", "TopicExists", "True")
        assert [name for name in finalizers("live") if name != FINALIZER] == others
        assert FINALIZER in finalizers("live")
        eventually(lambda: finalizers("leaving") == others)
        assert "topicId" not in site.shows("leaving", "Ready", "False", "Deleted")["status"]
    assert google.has("live") and not google.has("leaving")
