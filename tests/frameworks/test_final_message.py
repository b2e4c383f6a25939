import re

from loopstop.analysis.reports.search import run_id_in
from loopstop.frameworks import final_message

RUN = 3684295002475715034
MESSAGE = f"The run's budget of 500 rounds is used up. For details: loopstop show {RUN}"


def test_opencode_finds_no_status_to_retry_and_the_id_still_leads_to_the_run():
    message = final_message(MESSAGE, {"user-agent": "opencode/1.0 ai-sdk/provider-utils/4"})
    assert not re.search("429|500|502|503|504|524", message)
    assert run_id_in(message) == RUN


def test_other_clients_get_the_message_as_it_is():
    assert final_message(MESSAGE, {"user-agent": "OpenAI/Python 3"}) == MESSAGE
