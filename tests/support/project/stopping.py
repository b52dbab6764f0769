"""This hook has the launcher stop a run at an exact step, however the processes are scheduled."""

from pathlib import Path

from watchers import wait_until, worker_state


class RequestStop:
    """Makes the run's stop request once all workers are at `step`, and holds them until it arrives.

    A worker that was still at an earlier step would report the request in an earlier exchange.
    """

    def __init__(self, request, step):
        self.request, self.step = Path(request), step

    def post_update(self, context):
        if context.step != self.step:
            return
        arrivals = [self.request.with_name(f".arrived-{n}") for n in range(context.world_size)]
        arrivals[context.rank].touch()
        if context.rank == 0:
            wait_until(lambda: all(each.exists() for each in arrivals))
            for each in arrivals:
                each.unlink()
            self.request.touch()
        wait_until(lambda: worker_state(context).saver.pause_requested)
