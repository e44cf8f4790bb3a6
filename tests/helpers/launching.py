"""Engine calls as the tests of engines make them."""

import secrets
import time

from support import wait_for

from jobtape._format.launches import Resources
from jobtape._schedulers.interface import Request, Ticket


class Launcher:
    def __init__(self, engine, folder):
        self.engine = engine
        self.folder = folder
        folder.mkdir(exist_ok=True)

    def request(self, script, size=1, at_once=None, **resources):
        name = f"test-{secrets.token_hex(4)}"
        return Request(name, script, size, at_once or size, Resources(**resources), str(self.folder))

    def submit(self, *arguments, **options):
        request = self.request(*arguments, **options)
        return Ticket(self.engine.submit(request), request.name, request.size, request.folder)

    def until(self, ticket, condition, timeout_s=30):
        """The ticket's reports, by index, once `condition(reports)` holds. None stands for one that is left out."""

        def look():
            found = self.engine.poll([ticket])
            reports = [found.get((ticket.id, index)) for index in range(ticket.size)]
            return reports if condition(reports) else time.sleep(self.engine.least_poll_s / 5)

        return wait_for(look, timeout_s)

    def phases(self, ticket, *phases, **options):
        return self.until(ticket, lambda reports: tuple(one and one.phase for one in reports) == phases, **options)

    def endings(self, ticket, **options):
        return self.phases(ticket, *["ended"] * ticket.size, **options)

    def output(self, ticket, index=0):
        return (self.engine.output(ticket, index, 1 << 16) or b"").decode()
