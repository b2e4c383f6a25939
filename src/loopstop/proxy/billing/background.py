"""Charges a background response once its cost is known. Until then its reservation stands."""

from collections.abc import Sequence
from functools import partial

from msgspec.structs import replace

from loopstop.dialects.base import Reader
from loopstop.guard.history.fingerprints import without_text
from loopstop.guard.records import Alert
from loopstop.guard.spending.spend import Usage, tokens_in
from loopstop.proxy.billing.bill import Bill
from loopstop.proxy.sessions.matching import digest_of_answer, handle_of
from loopstop.store import links, turns
from loopstop.store.base import Transaction


async def collect(bill: Bill, response_id: str, reader: Reader) -> None:
    """Charge it to the run that started it, the first time that it is fetched to its end, or cancelled."""
    if not reader.ended:
        return
    answer, key = reader.answers()[0], bill.payer.key
    handle, usage = handle_of(key, response_id), reader.usage
    if usage is None:  # a cancelled one reports none
        usage = Usage(await bill.transact(partial(_prompt_of, handle)) or 0, tokens_in(reader.written), estimated=True)
    bill.add(usage, bill.rate)
    record = bill.record(dialect="other", spend=replace(bill.metered, tool_calls=len(answer.calls)))

    async def write(tx: Transaction) -> Sequence[Alert] | None:
        is_first = await turns.collect(tx, handle)
        if not is_first or not (link := await links.by_handle(tx, handle)):
            return None
        state = replace(link.turn_state, planned=without_text(answer.calls), prompt=usage.input, output=usage.output)
        await turns.complete(tx, replace(link, answer_digest=digest_of_answer(key, answer), turn_state=state), record)
        bill.payer = replace(bill.payer, turn=link.turn, session=link.session)  # so that its reservation is freed
        return ()

    await bill.settle(record, write=write)


async def _prompt_of(handle: int, tx: Transaction) -> int:
    link = await links.by_handle(tx, handle)
    return link.turn_state.prompt if link else 0
