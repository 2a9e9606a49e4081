"""Collection in a thread, while the caller learns."""

import atexit
import threading
from collections.abc import Callable


class Background:
    """Calls ``work`` in a thread until it returns false, raises, or is stopped."""

    def __init__(self, work: Callable[[], bool]) -> None:
        self.error: BaseException | None = None
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._run, args=(work,), name="rollick collector", daemon=True)
        atexit.register(self.stop)  # a daemon that Python ends in the middle of torch aborts the process

    @property
    def is_running(self) -> bool:
        return self._thread.is_alive()

    @property
    def is_elsewhere(self) -> bool:
        """Whether it is running, and the caller is another thread."""
        return self.is_running and threading.current_thread() is not self._thread

    def start(self) -> None:
        self._thread.start()

    def stop(self, timeout: float | None = None) -> None:
        """Wait for the call that is under way, and make no more."""
        self._stopping.set()
        if self.is_elsewhere:
            self._thread.join(timeout)
            if self.is_running:
                raise TimeoutError(f"The collector has not finished its batch within timeout={timeout} s.")
        atexit.unregister(self.stop)

    def _run(self, work: Callable[[], bool]) -> None:
        try:
            while not self._stopping.is_set() and work():
                pass
        except BaseException as error:
            self.error = error
            raise  # Python prints it now, in case the caller only ever waits for the buffer to fill
