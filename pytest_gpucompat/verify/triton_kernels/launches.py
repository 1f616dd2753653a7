"""Hold one launch to an interpretation of some of its programs, which always include the grid's last and first."""

from __future__ import annotations

import itertools
import math
import random
import time
from dataclasses import dataclass
from typing import Any, Callable, Iterator, Mapping

import torch
import triton.language as tl
from torch import Tensor
from torch.utils._pytree import tree_flatten

from ..operators.calls import as_bytes
from ..operators.judgements import TOO_LARGE, CannotVerify, Judgement, Matched, Mismatched, Unverified
from ..operators.rounding import unit
from .blocks import NOT_INTERPRETED, Block, as_block, gap, size_of, torch_type, triton_type, unknown_where
from .interpreter import plain, run_function
from .language import GridProgram
from .memory import Buffer, OffsetOverflow, Pointer, ProgramMemory, Window, Write, merged

NOTHING_TO_COMPARE = "a Triton kernel that wrote only zeros, or values that its source leaves open"
ATOMIC_SUMS = "a Triton kernel whose only results are atomic sums over a large grid"
SHARED_MEMORY = "a Triton kernel whose programs may write to the same addresses"

# In seconds: for the sample; for a whole grid of atomic additions; for one program; to rule out a race
_SAMPLE_TIME, _WHOLE_GRID_TIME, _PROGRAM_TIME, _RACE_TIME = 0.2, 2.0, 10.0, 3.0
# Of each axis, where atomic sums are tried on a smaller grid
_SMALL_GRID = 3
_FEWEST_PROGRAMS, _MOST_PROGRAMS = 4, 64
_MOST_REPEATED_BYTES = 1 << 28

# Launches the kernel with these arguments, by name, on this grid
Launch = Callable[[Mapping[str, Any], Any], None]


@dataclass
class _InterpretedProgram:
    position: tuple[int, ...]
    memory: ProgramMemory


@dataclass
class _Output:
    """What a buffer should hold at some indexes after the launch."""

    buffer: Buffer
    indexes: Tensor
    expected: Block
    # Those that wrote it: one, unless they add atomically
    runs: list[_InterpretedProgram]


@dataclass(frozen=True)
class WrongLaunch:
    """The evidence against a launch."""

    lines: tuple[str, ...]
    mismatch: Mismatched


class InterpretedLaunch:
    """One launch of a kernel. Make it before the launch, since it reads the inputs then. Afterwards, `judge` it.

    Making it raises CannotVerify if the kernel cannot be interpreted.
    """

    def __init__(self, kernel: Any, arguments: Mapping[str, Any], grid: tuple[int, ...]) -> None:
        self._kernel = kernel
        self._given = arguments
        self._grid = (*map(int, grid), 1, 1)[:3]
        self._buffers: dict[tuple[int, str], Buffer] = {}
        self._arguments = {}
        for parameter in kernel.params:
            value = arguments[parameter.name]
            is_constant = parameter.is_constexpr or isinstance(value, tl.constexpr)
            self._arguments[parameter.name] = plain(value) if is_constant else self._converted(parameter, value)
        self._positions = _positions(self._grid)
        self._runs: list[_InterpretedProgram] = []
        self._outputs: list[_Output] = []
        # Set if an offset overflows. That is known before the launch, which may then crash.
        self.overflow: WrongLaunch | None = None
        # Set by `judge`
        self.wrong: WrongLaunch | None = None
        self._run_sample()

    @property
    def _is_whole(self) -> bool:
        return len(self._runs) == math.prod(self._grid)

    def _converted(self, parameter: Any, value: Any) -> Any:
        """Return an argument as the kernel sees it."""
        if isinstance(value, tuple):
            members = [self._converted(parameter, member) for member in value]
            return value._make(members) if hasattr(value, "_make") else tuple(members)
        if hasattr(value, "block_shape"):  # A TensorDescriptor
            base = self._converted(parameter, value.base)
            return Window(base, value.shape, value.strides, value.block_shape, (), getattr(value, "padding", "zero"))
        if hasattr(value, "data_ptr"):
            tensor = value if isinstance(value, Tensor) else value.base  # From triton.reinterpret
            storage = tensor.untyped_storage()
            buffer = Buffer(parameter.name, storage, triton_type(value.dtype))
            buffer = self._buffers.setdefault((storage.data_ptr(), buffer.dtype.name), buffer)
            start = tensor.storage_offset() * tensor.element_size() // buffer.element_bytes
            return Pointer(buffer, as_block(start, tl.int64))
        if not isinstance(value, (int, float)):
            return plain(value)
        declared = getattr(parameter, "annotation_type", "")
        if declared and not declared.startswith("*"):
            return as_block(value, _declared_type(declared))
        if isinstance(value, float):
            return as_block(value, tl.float32)
        return as_block(value, tl.int64 if 2**31 <= value < 2**32 else None)

    def _run_sample(self) -> None:
        started = time.monotonic()
        only_adds = True
        for position in self._positions:
            run = self._run_program(position)
            if self.overflow:
                return
            self._runs.append(run)
            only_adds = only_adds and all(write.is_addition for write in run.memory.writes)
            spent, done = time.monotonic() - started, len(self._runs)
            if only_adds and spent / done * math.prod(self._grid) < _WHOLE_GRID_TIME:
                continue  # Sums can be compared only when all of their terms are known.
            if only_adds and spent < _SAMPLE_TIME:
                continue
            has_enough = done >= _FEWEST_PROGRAMS and spent > _SAMPLE_TIME
            if has_enough or done >= _MOST_PROGRAMS or (done >= 2 and spent > _WHOLE_GRID_TIME):
                return

    def _run_program(self, position: tuple[int, ...]) -> _InterpretedProgram:
        memory = ProgramMemory()
        program = GridProgram(position, self._grid, memory)
        try:
            run_function(self._kernel, program, time.monotonic() + _PROGRAM_TIME, **self._arguments)
        except OffsetOverflow as overflow:
            lines = str(overflow), f"in program {list(position)} of the grid {list(self._grid)}, at {program.line}"
            self.overflow = WrongLaunch(lines, Mismatched("an offset", (), 0, 0, math.inf, 0, 1, 1))
        except CannotVerify:
            raise
        except Exception as error:  # The language is large, and kernels use its corners.
            raise CannotVerify(NOT_INTERPRETED, f"{program.line}: {error!r}"[:300]) from error
        return _InterpretedProgram(position, memory)

    def judge(self) -> Judgement:
        """Compare the tensors, as they are after the launch, with what the sampled programs should have written."""
        if self.overflow:
            self.wrong = self.overflow
            return self.overflow.mismatch
        self._outputs = list(self._expected_outputs())
        if not (self._outputs or self._is_whole) and any(run.memory.writes for run in self._runs):
            return Unverified(ATOMIC_SUMS)
        found = self._compare({})
        if isinstance(found, list):
            return self._blame(found)
        return found

    def _expected_outputs(self) -> Iterator[_Output]:
        for buffer in self._buffers.values():
            writes = {run.position: _writes_to(buffer, run) for run in self._runs}
            writers = [run for run in self._runs if writes[run.position]]
            every_write = list(itertools.chain(*writes.values()))
            if not any(write.is_addition for write in every_write):
                for run in writers:
                    yield _Output(buffer, *_last_stores(writes[run.position]), [run])
            elif self._is_whole and buffer.copy is not None and all(write.is_addition for write in every_write):
                yield _Output(buffer, *_sums(buffer, every_write), writers)

    def _compare(self, copies: Mapping[int, Any]) -> Matched | Unverified | list[tuple[_Output, Tensor, Mismatched]]:
        """Return a list if any output is wrong, with its wrong indexes. `copies` replace storages, by address."""
        wrong = []
        closeness = relative_error = 0.0
        proves_something = False
        for output in self._outputs:
            buffer, expected = output.buffer, output.expected
            storage = copies.get(buffer.storage.data_ptr(), buffer.storage)
            actual = buffer.read_from(storage, output.indexes).values
            size, bound = size_of(expected.values.double()), expected.slack
            error = (actual - expected.values).abs().double()
            if buffer.dtype.is_floating():
                info = torch.finfo(torch_type(buffer.dtype))
                bound = 2 * bound + info.eps * (size + info.tiny) + 2.0**-126
                bound = unknown_where(size + bound > info.max, bound)
                error = gap(actual, expected.values)
            error = error.masked_fill(bound.isinf(), 0.0)
            shares = (error / bound).nan_to_num_(0.0, math.inf)
            if shares.max() > 1:
                worst, is_wrong = int(shares.argmax()), shares > 1
                numbers = actual[worst].item(), expected.values[worst].item(), float(error[worst]), float(bound[worst])
                place = (int(output.indexes[worst]),)
                mismatch = Mismatched(buffer.name, place, *numbers, int(is_wrong.sum()), len(error), not self._is_whole)
                wrong.append((output, output.indexes[is_wrong], mismatch))
            closeness = max(closeness, float(shares.max()))
            relative_error = max(relative_error, float(error.max() / size.max().clamp(min=1e-300)))
            # A kernel that reads nothing, as one that clears a tensor, can be judged on zeros.
            is_telling = (bound < size / 2) if any(run.memory.reads for run in output.runs) else bound.isfinite()
            proves_something = proves_something or bool(is_telling.any())
        if wrong:
            return wrong
        if not proves_something:
            return Unverified(NOTHING_TO_COMPARE)
        return Matched(not self._is_whole, closeness, relative_error=relative_error)

    def _blame(self, wrong: list[tuple[_Output, Tensor, Mismatched]]) -> Judgement:
        """Call the launch wrong, unless the kernel's source leaves room for what was found."""
        output, indexes, mismatch = max(wrong, key=lambda found: found[2].closeness)
        run = output.runs[0]
        writes = _writes_to(output.buffer, run)
        runs = self._more_runs(run.position)
        if _may_race(output, indexes, runs):
            return Unverified(SHARED_MEMORY)
        if len(runs) < math.prod(self._grid) and any(write.is_scattered for write in writes):
            # Any program that was not run may have written there last. That cannot be so for all sampled ones,
            # unless programs share addresses so often that it shows among those that were run.
            alike = sum(other.buffer is output.buffer for other in self._outputs)
            are_all_wrong = sum(found[0].buffer is output.buffer for found in wrong) == alike > 1
            if not are_all_wrong or _share_addresses(output.buffer, runs):
                return Unverified(SHARED_MEMORY)
        stores = [write.line for write in writes if (write.indexes == mismatch.index[0]).any()]
        where = f"in program {list(run.position)} of the grid {list(self._grid)}"
        if stores:
            where += f", stored at {stores[-1]}"
        self.wrong = WrongLaunch((mismatch.describe(), where), mismatch)
        return mismatch

    def _more_runs(self, position: tuple[int, ...]) -> list[_InterpretedProgram]:
        """Return the sample, the programs next to a position, and as many others as there is time for.

        The new ones run after the launch, so their values may be off. Only their addresses are of use.
        """
        deadline = time.monotonic() + _RACE_TIME
        runs = {run.position: run for run in self._runs}
        for other in itertools.chain(_neighbours(position, self._grid), self._positions):
            if time.monotonic() > deadline:
                break
            if other not in runs:
                runs[other] = self._run_program(other)
        return list(runs.values())

    def is_right_with(self, launch: Launch) -> bool | None:
        """Judge a launch on copies of the tensors as they were. Return None if those are not at hand."""
        if any(buffer.copy is None for buffer in self._written_buffers()):
            return None
        copies = self._copy_storages(list(self._buffers.values()))
        for buffer in self._buffers.values():
            if buffer.copy is not None:
                as_bytes(copies[buffer.storage.data_ptr()]).copy_(as_bytes(buffer.copy))
        launch(self._arguments_on(copies), self._grid)
        return not isinstance(self._compare(copies), list)

    def launch_small_grid(self, launch: Launch) -> InterpretedLaunch:
        """Launch so few programs, on copies of what they write, that all of them can be interpreted."""
        copies = self._copy_storages(self._written_buffers())
        arguments, grid = self._arguments_on(copies), tuple(min(size, _SMALL_GRID) for size in self._grid)
        small = InterpretedLaunch(self._kernel, arguments, grid)
        addresses = {copy.data_ptr() for copy in copies.values()}
        writes_to_copies = all(buffer.storage.data_ptr() in addresses for buffer in small._written_buffers())
        if not (small._is_whole and writes_to_copies) or any(run.memory.has_read_outside for run in small._runs):
            raise CannotVerify(ATOMIC_SUMS)
        launch(arguments, grid)
        return small

    def _written_buffers(self) -> list[Buffer]:
        return list({write.buffer for run in self._runs for write in run.memory.writes})

    def _copy_storages(self, buffers: list[Buffer]) -> dict[int, Any]:
        storages = {buffer.storage.data_ptr(): buffer.storage for buffer in buffers}
        if sum(storage.nbytes() for storage in storages.values()) > _MOST_REPEATED_BYTES:
            raise CannotVerify(TOO_LARGE)
        return {address: as_bytes(storage).clone().untyped_storage() for address, storage in storages.items()}

    def _arguments_on(self, copies: Mapping[int, Any]) -> dict[str, Any]:
        """Return the launch's arguments, with copies in the place of the storages at these addresses."""
        arguments = dict(self._given)
        for name, value in arguments.items():
            if isinstance(value, Tensor):
                storage = copies.get(value.untyped_storage().data_ptr(), value.untyped_storage())
                arguments[name] = value.new_empty(0).set_(storage, value.storage_offset(), value.shape, value.stride())
            elif any(isinstance(member, (Pointer, Window)) for member in tree_flatten(self._arguments[name])[0]):
                raise CannotVerify(NOT_INTERPRETED, f"the tensors in {name} cannot be copied")
        return arguments


def _declared_type(name: str) -> Any:
    """Return the type that a parameter's annotation names as "i64", "u8" or "fp32"."""
    if name == "u1":
        return tl.int1
    return tl.dtype({"i": "int", "u": "uint"}.get(name[0], name[0]) + name[1:])


def _writes_to(buffer: Buffer, run: _InterpretedProgram) -> list[Write]:
    return [write for write in run.memory.writes if write.buffer is buffer]


def _may_race(output: _Output, wrong_indexes: Tensor, runs: list[_InterpretedProgram]) -> bool:
    """Tell whether another program writes what is wrong, or what that was computed from."""
    touched = {output.buffer: [wrong_indexes]}
    for run in output.runs:
        for buffer, indexes in run.memory.reads:
            touched.setdefault(buffer, []).append(indexes)
    by_storage = {buffer.storage.data_ptr(): buffer for buffer in touched}
    own = {run.position for run in output.runs}
    written: dict[Buffer, list[Tensor]] = {}
    for run in runs:
        for write in run.memory.writes:
            if by_storage.get(write.buffer.storage.data_ptr(), write.buffer) is not write.buffer:
                return True  # One storage under two types
            is_own = run.position in own and (len(own) == 1 or write.buffer is output.buffer)
            if write.buffer in touched and not is_own:
                written.setdefault(write.buffer, []).append(write.indexes)
    return any(torch.isin(torch.cat(touched[buffer]), torch.cat(parts)).any() for buffer, parts in written.items())


def _share_addresses(buffer: Buffer, runs: list[_InterpretedProgram]) -> bool:
    writers = filter(None, [_writes_to(buffer, run) for run in runs])
    indexes = torch.cat([merged(writes)[0].unique() for writes in writers])
    return len(indexes.unique()) < len(indexes)


def _last_stores(writes: list[Write]) -> tuple[Tensor, Block]:
    indexes, block = merged(writes)
    indexes, order = indexes.sort(stable=True)
    is_last = torch.cat([indexes[1:] != indexes[:-1], indexes.new_ones(1, dtype=torch.bool)])
    return indexes[is_last], block.rearranged(lambda tensor: tensor[order[is_last]])


def _sums(buffer: Buffer, additions: list[Write]) -> tuple[Tensor, Block]:
    indexes, terms = merged(additions)
    indexes, places, counts = indexes.unique(return_inverse=True, return_counts=True)
    before = buffer.read(indexes)
    values = before.values.index_add(0, places, terms.values)
    error = before.slack.index_add(0, places, terms.slack)
    if buffer.dtype.is_floating():
        size = size_of(before.values).index_add(0, places, size_of(terms.values))
        error = error + size * counts * unit(torch_type(buffer.dtype))
    else:
        error = unknown_where(values.abs() >= 2 ** (buffer.dtype.primitive_bitwidth - 2), error)
    return indexes, Block(values, buffer.dtype, error)


def _positions(grid: tuple[int, ...]) -> Iterator[tuple[int, ...]]:
    """Yield each position once: the last, the first and the other corners, and then the rest in a scattered order."""
    total = math.prod(grid)
    if not total:
        return
    ends = itertools.product(*[(size - 1, 0) for size in grid])
    corners = dict.fromkeys([tuple(size - 1 for size in grid), (0, 0, 0), *ends])
    yield from corners
    chooser = random.Random(total)
    number, stride = chooser.randrange(total), int(total * 0.618) + 1
    while math.gcd(stride, total) != 1:
        stride += 1
    for _ in range(total):
        number = (number + stride) % total
        position = number % grid[0], number // grid[0] % grid[1], number // (grid[0] * grid[1])
        if position not in corners:
            yield position


def _neighbours(position: tuple[int, ...], grid: tuple[int, ...]) -> Iterator[tuple[int, ...]]:
    for axis, step in itertools.product(range(3), (-1, 1)):
        if 0 <= position[axis] + step < grid[axis]:
            yield (*position[:axis], position[axis] + step, *position[axis + 1 :])
