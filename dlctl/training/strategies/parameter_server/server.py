"""A ps task at work: it takes the workers' requests, and carries out the sequencer's orders."""

from __future__ import annotations

import math
import queue
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from torch import Tensor

from dlctl.distributed.p2p import P2PChannel
from dlctl.model.packing import pack, unpack
from dlctl.model.step_stats import StepStats
from dlctl.spec.cluster.address import TaskName
from dlctl.spec.run.strategy import StrategySettings
from dlctl.training.progress import Progress, add_spans
from dlctl.training.runtime.timeline import Timeline
from dlctl.training.strategies.parameter_server.sequencer import Order, Request, Sequencer
from dlctl.training.strategies.parameter_server.shard import Message, Shard

Connect = Callable[[TaskName, TaskName, str], P2PChannel]
PARAMETERS = "parameters"


class Holder:
    """`clip_norm` is for sync mode, where it is the workers' mean gradient that is clipped."""

    def __init__(
        self,
        shard: Shard,
        name: TaskName,
        holders: Sequence[TaskName],
        workers: Sequence[TaskName],
        connect: Connect,
        settings: StrategySettings,
        clip_norm: float | None = None,
        timeline: Timeline | None = None,
    ) -> None:
        self.shard = shard
        self.progress = Progress()
        self.changing: Callable[[], AbstractContextManager[Any]] = nullcontext
        """Around each batch of orders."""
        self.peers: list[P2PChannel] = []
        """For the first ps task, the others; for those, the first."""
        self._name, self._holders, self._connect = name, holders, connect
        self._settings = settings
        self._clip_norm = clip_norm if settings.mode == "sync" else None
        self._timeline = timeline or Timeline()
        self._inbox: queue.SimpleQueue[tuple[int, Message | Exception]] = queue.SimpleQueue()
        self._desks = [_Desk(number, worker, self._inbox) for number, worker in enumerate(workers)]
        self._last_loss: float | None = None

    def run(self) -> None:
        """Until every worker has left."""
        first, *others = self._holders
        leads = self._name == first
        for other in others if leads else [self._name]:
            self.peers.append(self._connect(first, other, "orders"))
        for desk in self._desks:
            desk.open(lambda worker: self._connect(self._name, worker, PARAMETERS))
        self._lead() if leads else self._follow()
        for desk in self._desks:
            desk.wait_until_closed()

    def after(self, order: Order, request: Message) -> None:
        """For a subclass. The request is that of the order's first worker."""

    def order_between_updates(self, order: Order) -> None:
        """Have every ps task see to an order that no worker has a part in, and wait for them."""
        self._tell_peers([[list(order)], False])
        self.after(order, {})
        for peer in self.peers:
            peer.receive()

    def _lead(self) -> None:
        sequencer = Sequencer(len(self._desks), self._settings, self.progress.step)
        while not sequencer.is_over:
            desk = self._next_request()
            if desk.loss:
                raise desk.loss
            request = Request(self._desks.index(desk), *desk.request["request"])
            if orders := sequencer.on_request(request):
                with self.changing():
                    self._tell_peers([[list(order) for order in orders], sequencer.is_over])
                    self._carry_out(orders)

    def _follow(self) -> None:
        is_over = False
        while not is_over:
            self._timeline.enter("waiting")
            orders, is_over = unpack(self.peers[0].receive())
            self._carry_out([Order(*order) for order in orders])

    def _next_request(self) -> _Desk:
        self._timeline.enter("waiting")
        worker, request = self._inbox.get()
        if isinstance(request, Exception):
            self._desks[worker].loss = request
        else:
            self._desks[worker].request = request
        return self._desks[worker]

    def _carry_out(self, orders: Sequence[Order]) -> None:
        for order in orders:
            desks = [self._desks[worker] for worker in order.workers]
            while not all(desk.request or desk.loss for desk in desks):
                self._next_request()
            # The first ps task will learn of a lost worker, and may still order a save.
            if lost := next((desk.loss for desk in desks if not desk.request), None):
                if order.action == "reply":
                    continue
                raise lost
            request = desks[0].request if desks else {}
            if "names" in request:
                self.shard.check_names(request.pop("names"), desks[0].worker)
            self._timeline.enter("communication" if order.action == "reply" else "compute")
            if order.action == "apply":
                self._apply([desk.request for desk in desks])
            elif order.action == "reply":
                self._reply(desks[0], order)
            elif order.action == "replace":
                self.shard.replace(request.pop("tensors"), desks[0].worker)
            self.after(order, request)
            if not desks:
                self._tell_peers(None)

    def _apply(self, pushes: Sequence[Message]) -> None:
        tallies = [StepStats(*push["tally"]) for push in pushes]
        self.shard.combine(pushes, tallies)
        scale = 1.0
        if self._clip_norm:
            norm = math.sqrt(self._sum_over_shards(self.shard.squared_norm()))
            scale = min(1.0, self._clip_norm / (norm + 1e-6))
        self.shard.update(pushes, tallies, scale)
        total, progress = StepStats(), self.progress
        for push, tally in zip(pushes, tallies, strict=True):
            total.add(tally)
            progress.position = max(progress.position, push["position"])
            progress.updated |= push["has_gradients"]
            add_spans(progress.used, push["spans"])
            del push["gradients"], push["buffers"]
        progress.advance(total)
        self._last_loss = total.loss

    def _sum_over_shards(self, own: float) -> float:
        if self._name != self._holders[0]:
            self._tell_peers(own)
            return unpack(self.peers[0].receive())
        total = own + sum(unpack(peer.receive()) for peer in self.peers)
        self._tell_peers(total)
        return total

    def _reply(self, desk: _Desk, order: Order) -> None:
        progress = self.progress
        reply: Message = {
            "tensors": self.shard.changed_since(desk.edition),
            "order": list(order),
            "sums": [progress.step, progress.examples, progress.weight, progress.weighted_loss],
            "place": [progress.position, progress.updated],
            "used": progress.used if desk.request["request"][0] == "rest" else None,
            "loss": self._last_loss,
            "held": time.monotonic() - desk.request["came"],
        }
        desk.edition = self.shard.edition
        desk.answer(pack(reply))

    def _tell_peers(self, value: Any) -> None:
        for peer in self.peers:
            peer.send(pack(value))


class _Desk:
    """One worker's line, with a thread of its own so that a slow link holds up no other."""

    def __init__(
        self,
        number: int,
        worker: TaskName,
        inbox: queue.SimpleQueue[tuple[int, Message | Exception]],
    ) -> None:
        self.worker = worker
        self.request: Message = {}
        self.loss: Exception | None = None
        self.edition = 0
        """Of the weights that the worker has."""
        self._number, self._inbox = number, inbox
        self._replies: queue.SimpleQueue[Tensor] = queue.SimpleQueue()

    def open(self, connect: Callable[[TaskName], P2PChannel]) -> None:
        self._thread = threading.Thread(target=self._serve, args=(connect,), daemon=True)
        self._thread.start()

    def answer(self, reply: Tensor) -> None:
        self.request = {}
        self._replies.put(reply)

    def wait_until_closed(self) -> None:
        self._thread.join()

    def _serve(self, connect: Callable[[TaskName], P2PChannel]) -> None:
        try:
            line, kind = connect(self.worker), None
            while kind != "leave":
                request = unpack(line.receive()) | {"came": time.monotonic()}
                kind = request["request"][0]
                self._inbox.put((self._number, request))
                del request
                line.send(self._replies.get())
            line.receive()  # the worker has its last reply, which closing the line could lose
        except Exception as error:
            self._inbox.put((self._number, error))
