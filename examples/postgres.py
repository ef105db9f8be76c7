"""Tenants of one PostgreSQL database. Each gets a schema, and a login in a Secret.

A Pod takes that Secret with `envFrom`. Deleting a Tenant drops its tables. The status lists them,
at once if a migration ends with `NOTIFY tenants, 'namespace/name'`.

pip install 'psycopg[binary,pool]'
finis manifests examples/postgres.py --crds | kubectl apply -f -
POSTGRES_URL=postgresql://SUPERUSER@HOST/DATABASE finis run examples/postgres.py
"""

import asyncio
import base64
import os
import secrets
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Annotated

import msgspec
from psycopg import AsyncConnection, errors, sql
from psycopg_pool import AsyncConnectionPool

import finis
from finis.kinds import Secret


class TenantSpec(msgspec.Struct, rename="camel"):
    connections: Annotated[int, msgspec.Meta(ge=0, le=1000)] = 10
    transaction_seconds: Annotated[int, msgspec.Meta(ge=1, le=86400)] = 300


Tenant = finis.Kind("postgres.example.com/v1", "Tenant", spec=TenantSpec, crd=finis.Crd(own=True))

END_SESSIONS = "SELECT pg_terminate_backend(pid, 5000) FROM pg_stat_activity WHERE usename = %s"


@asynccontextmanager
async def connect(kube: finis.Client) -> AsyncIterator[AsyncConnectionPool]:
    if not (url := os.environ.get("POSTGRES_URL")):
        raise finis.InputError("set POSTGRES_URL, as postgresql://SUPERUSER@HOST/DATABASE")
    check = AsyncConnectionPool.check_connection
    async with AsyncConnectionPool(url, min_size=1, max_size=4, check=check) as pool:
        yield pool


async def provide(tenant: finis.Object[TenantSpec], ctx: finis.Context) -> None:
    # Pinned before the role exists, so no crash can leave one that the cleanup does not know of.
    name = ctx.pin("role", f"tenant_{secrets.token_hex(8)}")
    role, limit, last = sql.Identifier(name), tenant.spec.connections, ctx.last_spec(tenant)

    async with ctx.lifespan(connect).connection() as db:  # One transaction.
        server = {"PGHOST": db.info.host, "PGPORT": str(db.info.port), "PGDATABASE": db.info.dbname}
        login = ctx.child(
            {
                "apiVersion": "v1",
                "kind": "Secret",
                "metadata": {"name": f"{tenant.name}-login"},
                "stringData": server | {"PGUSER": name, "PGPASSWORD": secrets.token_urlsafe()},
            },
            once=["stringData.PGPASSWORD"],
        )
        if login is None:
            return  # The server refused it, and finis shows why on the Tenant.
        # The stored password, and not this pass's. Hashed here, since statements can be logged.
        password = base64.b64decode(login["data"]["PGPASSWORD"])
        hashed = db.pgconn.encrypt_password(password, name.encode(), b"scram-sha-256").decode()

        if not await has_role(db, name):
            await db.execute(sql.SQL("CREATE ROLE {}").format(role))
        alter = sql.SQL("ALTER ROLE {} LOGIN PASSWORD {} CONNECTION LIMIT {}")
        await db.execute(alter.format(role, hashed, limit))
        await db.execute(sql.SQL("CREATE SCHEMA IF NOT EXISTS AUTHORIZATION {}").format(role))
        await db.commit()

        if last and limit < last.connections:
            # PostgreSQL checks the limit only at login, so the newest sessions have to go.
            oldest = "SELECT pid FROM pg_stat_activity WHERE usename = %s ORDER BY backend_start"
            surplus = f"{END_SESSIONS} AND pid NOT IN ({oldest} LIMIT %s)"
            await db.execute(surplus, [name, name, limit])
        tables = await db.execute("SELECT tablename FROM pg_tables WHERE schemaname = %s", [name])
        ctx.status["tables"] = sorted([table async for (table,) in tables])
    ctx.condition("Ready", True, "Provided")
    ctx.recheck(300)  # A NOTIFY is lost if nobody listens just then.


async def drop(tenant: finis.Object[TenantSpec], ctx: finis.Context) -> finis.Done:
    name = ctx.pinned("role")
    async with ctx.lifespan(connect).connection() as db:
        if name and await has_role(db, name):
            role = sql.Identifier(name)
            await db.execute(sql.SQL("ALTER ROLE {} NOLOGIN").format(role))
            await db.commit()
            await db.execute(END_SESSIONS, [name])
            try:
                # No CASCADE, which would take other people's views along.
                await db.execute(sql.SQL("DROP OWNED BY {0}; DROP ROLE {0}").format(role))
            except errors.DependentObjectsStillExist as error:
                raise finis.Blocked(f"{name} is in use: {error.diag.message_detail}") from error
    return finis.DONE


async def has_role(db: AsyncConnection, name: str) -> bool:
    return (await db.execute("SELECT FROM pg_roles WHERE rolname = %s", [name])).rowcount > 0


async def end_long_transactions(tenant: finis.Object[TenantSpec], ctx: finis.TaskContext) -> None:
    """A tenant can lift PostgreSQL's own timeouts. finis starts this anew when the spec changes."""
    seconds = tenant.spec.transaction_seconds
    overdue = f"{END_SESSIONS} AND xact_start < now() - make_interval(secs => %s)"
    while True:
        await asyncio.sleep(min(seconds, 10))
        async with ctx.lifespan(connect).connection() as db:
            ended = await db.execute(overdue, [ctx.pinned("role"), seconds])
        if ended.rowcount:
            message = f"ended a transaction that took over {seconds} s"
            await ctx.kube.event(tenant, "TransactionEnded", message, warning=True)


async def migrations(pool: AsyncConnectionPool) -> AsyncIterator[str]:
    # Not one of the pool's, which would go on listening for its next user.
    async with await AsyncConnection.connect(os.environ["POSTGRES_URL"], autocommit=True) as db:
        await db.execute("LISTEN tenants")
        async for notification in db.notifies():
            yield notification.payload


tenants = finis.Controller(
    "tenants",
    Tenant,
    reconcile=provide,
    owns=[Secret],
    finalizers=[finis.Finalizer("postgres.example.com/tenant", drop)],
    lifespan=connect,
    task=end_long_transactions,
    sources=[migrations],
)

if __name__ == "__main__":
    finis.run(tenants)
