"""Compare a call with float64 again, at growing intervals, as far as a share of the program's time pays for it."""

from __future__ import annotations

import contextlib
import time
from typing import Any, Callable

from ...judging import capture_call, examine
from ...operators.judgements import Matched, Mismatched
from ...operators.judging import Captured
from ...records.live import record_operator
from ..distinct import DistinctCall
from ..operator_info import OperatorInfo
from ..recorder import Recorder
from .blame import is_overflow
from .instrument import LaterChecks
from .reporting import report_mismatch

_SHARE_OF_TIME = 0.03
_SHARE_OF_OVERHEAD = 0.2
# A run on the CPU is short and is made for its checks, so those get this much time from the start.
_SECONDS_IN_ADVANCE_ON_THE_CPU = 10.0
_FEWEST_CALLS_TO_POSTPONE = 32
_LONGEST_INTERVAL = 1 << 14


class Rechecks:
    """Ask whether a call `is_due`, and if so make the call through `run`."""

    def __init__(self, recorder: Recorder, later: LaterChecks) -> None:
        self._recorder = recorder
        self._later = later
        overhead = recorder.options.overhead
        self._share = _SHARE_OF_OVERHEAD * overhead / 100 if overhead else _SHARE_OF_TIME
        self._advance = 0.0 if overhead else _SECONDS_IN_ADVANCE_ON_THE_CPU
        self.after_fork()

    def after_fork(self) -> None:
        self._started_at: float | None = None
        self._spent = 0.0

    def is_due(self, distinct: DistinctCall, count: int) -> bool:
        """Tell whether a call's occurrence is to be compared. If there is no time for that now, it is put off."""
        if count < distinct.next_recheck:
            return False
        if self._can_afford(distinct):
            return True
        distinct.next_recheck = count + max(count // 8, _FEWEST_CALLS_TO_POSTPONE)
        return False

    def _can_afford(self, distinct: DistinctCall) -> bool:
        now = time.perf_counter()
        self._started_at = self._started_at or now
        advance = 0.0 if distinct.is_on_gpu else self._advance
        return self._spent + distinct.seconds_to_compare <= self._share * (now - self._started_at) + advance

    def run(
        self, operator: OperatorInfo, distinct: DistinctCall, args: Any, kwargs: Any, run: Callable[[], object]
    ) -> object:
        __tracebackhide__ = True
        recorder, started = self._recorder, time.perf_counter()
        distinct.next_recheck = distinct.count + min(distinct.count, _LONGEST_INTERVAL)
        writes_ended = self._later.writes_ended
        captured = None
        with recorder.unobserved(), contextlib.suppress(Exception):  # No trouble of ours may reach the program.
            call, tensors = record_operator(operator.overload, args, kwargs)
            captured = capture_call(call, tensors)
        result = run()
        if isinstance(captured, Captured) and not distinct.is_wrong:
            with recorder.unobserved(), contextlib.suppress(Exception):
                judgement = examine(captured, result, may_try=False).judgement
                is_undisturbed = self._later.has_no_writes_since(writes_ended, own=bool(operator.written))
                if isinstance(judgement, Mismatched) and is_undisturbed:
                    self._report(distinct, recorder.located(call), captured, judgement)
        distinct.seconds_to_compare = time.perf_counter() - started
        self._spent += distinct.seconds_to_compare
        return result

    def _report(self, distinct: DistinctCall, call: Any, captured: Captured, mismatch: Mismatched) -> None:
        if is_overflow(captured, mismatch, is_backward=bool(call.site.backward)):
            return
        again = captured.repeat()
        repeats = isinstance(again, Mismatched) if isinstance(again, (Matched, Mismatched)) else None
        report_mismatch(self._recorder, distinct, call, captured, mismatch, repeats)
