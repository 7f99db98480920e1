"""Following any kind of object in the background, with no queue that can grow."""

import threading
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Generic, NamedTuple, TypeVar

from flannel.clients import workers
from flannel.clients.retries import Retries, jittered
from flannel.errors import TRANSIENT_ERRORS

_T = TypeVar("_T")
_SHORTEST_WATCH_SECONDS = 0.5


class Changes(NamedTuple, Generic[_T]):
    objects: Mapping[str, _T | None]  # By name; None for an object that has gone.
    is_complete: bool = False  # If so, objects that it leaves out have gone too.


ChangesLike = tuple[Mapping[str, _T | None], bool]  # Such as a store's `Update`.


def apply(changes: ChangesLike[_T], known: dict[str, _T]) -> dict[str, _T | None]:
    """Bring `known` up to date, and return what differed. A Node's heartbeat changes nothing."""
    objects, is_complete = changes
    gone = dict.fromkeys(known) if is_complete else {}
    changed = {name: new for name, new in {**gone, **objects}.items() if new != known.get(name)}
    for name, new in changed.items():
        if new is None:
            del known[name]
        else:
            known[name] = new
    return changed


class Inbox(Generic[_T]):
    """Changes that wait for their reader. It holds only the latest state of each object."""

    def __init__(self) -> None:
        self._arrived = threading.Condition()
        self._objects: dict[str, _T | None] = {}
        self._is_complete = self._is_woken = False
        self._interruption: BaseException | None = None

    def put(self, changes: ChangesLike[_T]) -> None:
        objects, is_complete = changes
        with self._arrived:
            if is_complete:
                self._objects, self._is_complete = {}, True
            self._objects.update(objects)
            self._arrived.notify()

    def wake(self) -> None:
        """Make `take` return, with or without changes."""
        with self._arrived:
            self._is_woken = True
            self._arrived.notify()

    def interrupt(self, error: BaseException) -> None:
        """Make `take` and `check` raise this error."""
        with self._arrived:
            self._interruption = error
            self._arrived.notify()

    def check(self) -> None:
        if self._interruption:
            raise self._interruption

    def take(self, timeout: float | None) -> Changes[_T]:
        """What has arrived since the last call; nothing if the time runs out."""
        with self._arrived:
            self._arrived.wait_for(
                lambda: self._objects or self._is_complete or self._is_woken or self._interruption,
                timeout,
            )
            self.check()
            changes = Changes(self._objects, self._is_complete)
            self._objects, self._is_complete, self._is_woken = {}, False, False
            return changes

    def take_all_but(self, name: str) -> dict[str, _T | None]:
        """The changes to other objects, without waiting. A complete listing is left for `take`."""
        with self._arrived:
            names = [] if self._is_complete else [each for each in self._objects if each != name]
            return {each: self._objects.pop(each) for each in names}


class Follower(Generic[_T]):
    """Runs a watch on a thread, puts what it yields into `inbox`, and restarts it with back-off.

    `watch` yields a complete listing and then changes. `on_problem` gets the text of every
    failure, and an empty text when the watch works again. The thread also ends once `stop` is set.
    """

    def __init__(
        self,
        watch: Callable[[], Iterator[ChangesLike[_T]]],
        on_problem: Callable[[str], None],
        stop: threading.Event | None = None,
    ) -> None:
        self.inbox: Inbox[_T] = Inbox()
        self._watch, self._retries = watch, Retries(on_problem)
        self._lock = threading.Lock()
        self._stop = stop
        self._current: workers.Worker | None = None
        self._workers: list[workers.Worker] = []

    def start(self) -> None:
        """List and watch afresh. An earlier watch may hang on a dead link, so it is not awaited."""
        with self._lock:
            if self._current:
                self._current.cancel()
            self._current = workers.Worker("follower", self._follow, self._stop)
            self._workers = [*(each for each in self._workers if each.is_alive()), self._current]
            self._current.start()

    def stop(self) -> None:
        """End the thread. A watch that waits outside `workers` ends when it next yields."""
        with self._lock:
            self._current, ending, self._workers = None, self._workers, []
        workers.end(ending)

    def _follow(self) -> None:
        try:
            while self._is_current():
                began = time.monotonic()
                try:
                    self._watch_once()
                    delay = began + _SHORTEST_WATCH_SECONDS - time.monotonic()
                except TRANSIENT_ERRORS as error:
                    with self._lock:
                        delay = self._retries.failed(error) if self._is_current() else 0
                workers.sleep(jittered(max(delay, 0)))
        except workers.Cancelled:
            return
        except BaseException as error:  # A daemon that no longer watches must not look alive.
            if self._is_current():
                self.inbox.interrupt(error)

    def _watch_once(self) -> None:
        for count, changes in enumerate(self._watch()):
            workers.checkpoint()
            with self._lock:
                if not self._is_current():
                    return
                self.inbox.put(changes)
                if count:  # A listing proves little: the watch after it may always fail.
                    self._retries.succeeded()

    def _is_current(self) -> bool:
        return self._current is threading.current_thread()
