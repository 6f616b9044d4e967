"""Answers requests in order, here or on a DataLoader's worker processes."""

from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NoReturn, Protocol

import torch
from torch.utils.data import DataLoader, Dataset, get_worker_info
from torch.utils.data._utils.pin_memory import pin_memory

from samestep._rng import as_in_a_worker


class Server(Protocol):
    dataset: Any
    #: Whether it keys the global generators.
    keys: bool

    def __call__(self, request: Any) -> Any: ...


def serving_here(server: Server) -> AbstractContextManager[None]:
    return as_in_a_worker() if server.keys else nullcontext()


def raise_at(error: Exception, where: str) -> NoReturn:
    """Raises the dataset's own error, which now tells where it happened."""
    if isinstance(error, StopIteration):  # It would end the caller's loop in silence.
        raise RuntimeError(f"the dataset raised StopIteration ({where})") from error
    if len(error.args) == 1 and isinstance(error.args[0], str) and not isinstance(error, KeyError):
        error.args = (f"{error.args[0]} ({where})",)
    elif hasattr(error, "add_note"):
        error.add_note(where)
    raise error


class _Served(Dataset[Any]):
    def __init__(self, server: Server) -> None:
        self._samestep_server = server

    def __getitem__(self, request: Any) -> Any:
        return self._samestep_server(request)


class _StartWorker:
    """Shows the caller's worker_init_fn and dataset what they would see in a stock loader."""

    def __init__(self, function: Callable[[int], None] | None, stream: bool) -> None:
        self._function, self._stream = function, stream

    def __call__(self, worker_id: int) -> None:
        info: Any = get_worker_info()
        object.__setattr__(info, "dataset", info.dataset._samestep_server.dataset)
        if self._stream:  # So that a function that splits the stream among workers leaves it whole.
            object.__setattr__(info, "id", 0)
            object.__setattr__(info, "num_workers", 1)
        if self._function is not None:
            self._function(worker_id)


class _Requests:
    def __init__(self) -> None:
        self.pending: Iterable[Any] = ()

    def __iter__(self) -> Iterator[Any]:
        return iter(self.pending)


def _unchanged(answer: Any) -> Any:
    return answer


class Workers:
    """Request i of a pass goes to worker i modulo their number."""

    def __init__(self, loader: DataLoader[Any], server: Server, stream: bool = False) -> None:
        self.count = loader.num_workers
        self._server = server
        self._pins = loader.pin_memory and torch.accelerator.is_available()
        self._requests = _Requests()
        self._generator = torch.Generator()
        self._loader = DataLoader(
            _Served(server),
            batch_size=None,
            sampler=self._requests,
            collate_fn=_unchanged,
            generator=self._generator,
            worker_init_fn=_StartWorker(loader.worker_init_fn, stream),
            num_workers=loader.num_workers,
            pin_memory=self._pins,
            timeout=loader.timeout,
            multiprocessing_context=loader.multiprocessing_context,
            prefetch_factor=loader.prefetch_factor,
            persistent_workers=loader.persistent_workers,
        )

    def answer(self, requests: Iterable[Any], key: int) -> Generator[Any, None, None]:
        """`key` seeds the workers, for datasets that nothing else keys."""
        server = self._server
        if self.count == 0:
            for request in requests:
                if server.keys:
                    with as_in_a_worker():
                        answer = server(request)
                else:
                    answer = server(request)
                yield pin_memory(answer) if self._pins else answer
            return
        self._requests.pending = requests
        self._generator.manual_seed(key)
        answers: Any = iter(self._loader)
        try:
            yield from answers
        except GeneratorExit:
            raise
        except BaseException:
            # After a worker's death or Ctrl-C even persistent ones must go.
            self._loader._iterator = None
            raise
        finally:
            if self._loader._iterator is not answers:
                answers._shutdown_workers()
