"""The browsers that have signed out of the dashboard, by the id in their cookie."""

from loopstop.store.base import Store


async def add(store: Store, browser: str) -> None:
    sql = "INSERT INTO sign_outs (browser) VALUES (?) ON CONFLICT DO NOTHING"
    await store.write(lambda transaction: transaction.fetch(sql, browser))


async def has(store: Store, browser: str) -> bool:
    return bool(await store.read("SELECT 1 FROM sign_outs WHERE browser = ?", browser))
