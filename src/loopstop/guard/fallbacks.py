"""What to give up, and in which order, when the upstream rejects a request that the guard has amended."""

from loopstop.guard.commands import REJECTED, Ask, Offer, Placement

SAFE_OUTPUT = 4096  # every model accepts a limit this low, so a rejection has another cause
TEMPLATE_ERROR = 500  # how llama.cpp and Ollama report a message that the chat template refuses


class Fallbacks:
    def __init__(self, placement: Placement, *, may_trim: bool) -> None:
        self.placement = placement
        self.may_trim = may_trim  # the tools
        self.may_limit = True  # the output

    @staticmethod
    def is_last_try(ask: Ask) -> bool:
        return not (ask.notices or ask.model) and ask.offer is Offer.OWN and (ask.max_output or 0) <= SAFE_OUTPUT

    def fall_back(self, ask: Ask, status: int) -> bool:
        """Give up one thing that may have caused this error. False if there is none."""
        is_rejected = status in REJECTED
        may_be_notice = bool(ask.notices) and (is_rejected or status == TEMPLATE_ERROR)
        if is_rejected and ask.offer is Offer.ONLY_FINISH:
            self.may_trim = False
        elif may_be_notice and self.placement is Placement.USUAL:
            self.placement = Placement.JOINED
        elif is_rejected and (ask.max_output or 0) > SAFE_OUTPUT:
            self.may_limit = False
        elif may_be_notice:
            self.placement = Placement.NOWHERE
        else:
            return False
        return True
