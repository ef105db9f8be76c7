"""Tenants as their users see them."""

import base64

import psycopg
import pytest

from tests.support import create, eventually, get, path_of

SHOP = {"apiVersion": "postgres.example.com/v1", "kind": "Tenant", "metadata": {"name": "shop"}}


def rows(url, query):
    with psycopg.connect(url, autocommit=True) as db:
        found = db.execute(query)
        return [row[0] for row in found] if found.description else None


def in_postgres(url):
    roles = rows(url, "SELECT 'role ' || rolname FROM pg_roles")
    return {*roles, *rows(url, "SELECT 'schema ' || nspname FROM pg_namespace")}


def ready_tenant(plane, namespace):
    create(plane, SHOP, namespace)
    path = path_of(plane, SHOP, namespace)
    eventually(lambda: "tables" in get(plane, path).get("status", {}))
    return path


def login_of(plane, namespace):
    data = get(plane, f"/api/v1/namespaces/{namespace}/secrets/shop-login")["data"]
    login = {key[2:].lower(): base64.b64decode(value).decode() for key, value in data.items()}
    return psycopg.conninfo.make_conninfo(dbname=login.pop("database"), **login)


def is_open(session):
    try:
        session.execute("SELECT 1")
    except psycopg.OperationalError:
        return False
    return True


def a_tenants_life(plane, namespace, url):
    """What examples/postgres.py, running for that namespace, must bring about."""
    before = in_postgres(url)
    path, login = ready_tenant(plane, namespace), login_of(plane, namespace)
    with pytest.raises(psycopg.OperationalError, match="password authentication failed"):
        psycopg.connect(login, password="wrong")

    with (
        psycopg.connect(login, autocommit=True) as oldest,
        psycopg.connect(login, autocommit=True) as newest,
    ):
        # The source. The first table may be found by a pass that was due anyway.
        for table in ("carts", "orders"):
            oldest.execute(f"CREATE TABLE {table} ()")

            def listed(table=table):
                oldest.execute(f"NOTIFY tenants, '{namespace}/shop'")
                return table in get(plane, path)["status"]["tables"]

            eventually(listed)

        # The last spec.
        plane.request("PATCH", path, {"spec": {"connections": 1}})
        eventually(lambda: not is_open(newest))
        assert is_open(oldest)

        # The task.
        plane.request("PATCH", path, {"spec": {"connections": 5, "transactionSeconds": 1}})
        oldest.execute("BEGIN")
        eventually(lambda: not is_open(oldest))
    events = f"/api/v1/namespaces/{namespace}/events?fieldSelector=reason=TransactionEnded"
    eventually(lambda: get(plane, events)["items"])

    # The password has outlasted every pass, and a session does not hold up the cleanup.
    assert login_of(plane, namespace) == login
    with psycopg.connect(login, autocommit=True) as idle:
        plane.request("DELETE", path)
        eventually(lambda: get(plane, path) is None)
        assert not is_open(idle)
    assert in_postgres(url) == before
