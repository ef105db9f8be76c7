"""examples/postgres.py on a real PostgreSQL. tests/manifests runs a life under its printed RBAC."""

import json

import psycopg
import pytest

from examples.postgres import tenants
from finis.testing import running
from tests.postgres.life import SHOP, in_postgres, login_of, ready_tenant, rows
from tests.support import eventually, get
from tests.support.postgres import postgres_server


@pytest.fixture(scope="module")
def url():
    with postgres_server() as url, pytest.MonkeyPatch.context() as patch:
        patch.setenv("POSTGRES_URL", url)
        yield url


@pytest.fixture
def shop(url, control_plane, namespace):
    with running(tenants, kubeconfig=control_plane.kubeconfig, namespace=namespace):
        yield ready_tenant(control_plane, namespace)


def test_anothers_view_holds_up_the_cleanup(shop, url, control_plane, namespace):
    login = login_of(control_plane, namespace)
    (role,) = rows(login, "SELECT current_user")
    rows(login, "CREATE TABLE orders AS SELECT 7 AS id")
    rows(url, f"CREATE VIEW report AS SELECT id FROM {role}.orders")

    control_plane.request("DELETE", shop)
    eventually(lambda: "view report depends on" in json.dumps(get(control_plane, shop)))
    assert rows(url, "SELECT id FROM report") == [7]

    rows(url, f"DROP VIEW report; NOTIFY tenants, '{namespace}/shop'")
    eventually(lambda: get(control_plane, shop) is None)
    assert not {f"role {role}", f"schema {role}"} & in_postgres(url)


def test_it_outlives_its_connections(shop, url, control_plane, namespace):
    login = login_of(control_plane, namespace)
    listeners = "SELECT pid FROM pg_stat_activity WHERE query = 'LISTEN tenants' AND state = 'idle'"
    old = eventually(lambda: set(rows(url, listeners)))
    others = "usename = 'admin' AND pid <> pg_backend_pid()"
    rows(url, f"SELECT pg_terminate_backend(pid, 5000) FROM pg_stat_activity WHERE {others}")

    eventually(lambda: set(rows(url, listeners)) - old)
    rows(login, f"CREATE TABLE orders (); NOTIFY tenants, '{namespace}/shop'")
    eventually(lambda: get(control_plane, shop)["status"]["tables"] == ["orders"])


def test_deleting_the_secret_changes_the_password(shop, control_plane, namespace):
    old = login_of(control_plane, namespace)
    secret = f"/api/v1/namespaces/{namespace}/secrets/shop-login"
    control_plane.request("DELETE", secret)

    def old_is_refused():
        try:
            psycopg.connect(old).close()
        except psycopg.OperationalError as error:
            return "password authentication failed" in str(error)

    eventually(old_is_refused)
    assert rows(login_of(control_plane, namespace), "SELECT 1") == [1]


@pytest.mark.long
@pytest.mark.timeout(900)
def test_no_crash_leaks_a_role_or_a_schema(url, finis_explore):
    edits = [{"spec": {"connections": 1}}]
    explored = finis_explore(tenants, SHOP, lambda: in_postgres(url), edits=edits)
    assert explored.faults > 40
