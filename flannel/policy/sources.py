"""The three watches that the compiler feeds on."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Generic, TypeVar

from flannel.clients.follower import Changes, Follower, apply
from flannel.clients.kubernetes import ApiError, KubernetesClient
from flannel.clients.kubernetes_types import Object, Resource
from flannel.policy import objects

_O = TypeVar("_O", bound=Object)
_T = TypeVar("_T")
_FORBIDDEN = 403


class Source(Generic[_T]):
    """Follows one kind of object, and calls `wake` whenever there may be something to take."""

    def __init__(
        self,
        api: KubernetesClient,
        resource: Resource[_O],
        convert: Callable[[_O], _T],
        wake: Callable[[], None],
    ) -> None:
        self.known: dict[str, _T] = {}
        self.is_listed, self.problem = False, ""
        self._watching: object = None  # Stands for the watch that has listed, and still runs.
        self._plural, self._wake = resource.plural, wake
        # An old listing could take away rules that the node already has.
        watch = partial(api.watch, resource, convert, from_cache=False)
        self.follower = Follower(partial(self._watch, watch), self._report)

    @property
    def is_current(self) -> bool:
        return self._watching is not None and not self.problem

    def start(self) -> None:
        self._watching = None
        self.follower.start()

    def take(self) -> dict[str, _T | None]:
        """The objects that now differ in something that we keep."""
        changes = self.follower.inbox.take(0)
        self.is_listed |= changes.is_complete
        return apply(changes, self.known)

    def _watch(self, watch: Callable[[], Iterator[Changes[_T]]]) -> Iterator[Changes[_T]]:
        this_watch = object()
        try:
            for changes in watch():
                yield changes
                self._watching = this_watch
                self._wake()  # By now the follower has put them in its inbox.
        except ApiError as error:
            if error.status != _FORBIDDEN:
                raise
            need = f"NetworkPolicy needs the permission to list and watch {self._plural}"
            raise ApiError(f"{need}, as in deploy/network-policy.yaml: {error}") from error
        finally:  # A watch also ends without an error, and the next listing may have to wait.
            if self._watching is this_watch:
                self._watching = None

    def _report(self, problem: str) -> None:
        self.problem = problem
        self._wake()


class Sources:
    def __init__(self, api: KubernetesClient, wake: Callable[[], None]) -> None:
        self.pods = Source(api, objects.PODS, objects.pod, wake)
        self.namespaces = Source(api, objects.NAMESPACES, objects.labels, wake)
        self.policies = Source(api, objects.POLICIES, objects.policy, wake)
        self._all = (self.policies, self.pods, self.namespaces)

    def start(self) -> None:
        """Also to begin again, when the connections may have died."""
        for each in self._all:
            each.start()

    def stop(self) -> None:
        for each in self._all:
            each.follower.stop()

    def check(self) -> None:
        """Raise the error that has ended a watch's thread, if any."""
        for each in self._all:
            each.follower.inbox.check()

    @property
    def are_listed(self) -> bool:
        return all(each.is_listed for each in self._all)

    @property
    def problem(self) -> str:
        return next(filter(None, (each.problem for each in self._all)), "")

    @property
    def are_out_of_step(self) -> bool:
        """Whether we hear of new pods, and might not hear of the policies that select them."""
        return self.pods.is_current and not (
            self.policies.is_current and self.namespaces.is_current
        )
