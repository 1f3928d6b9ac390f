"""The native loop in which a team of threads runs launches back to back, and shares their tasks.

Each thread owns one stretch of every launch's tasks. So it streams through adjacent memory, mostly
reads what it wrote itself in the launch before, and claims tasks without leaving its own cache.
A thread that runs out takes from the others, so one that is slow or absent holds nobody up.

The loop takes a block of 8-byte slots: a `header`, a record for each launch, and `END`. A record is
the kernel's address, its number of tasks, its number of parameters, and those. Any number of
threads may enter with one block, and each returns once all the launches have finished.
"""

from __future__ import annotations

import struct

from polykern.backends.llvm import linker

RECORD_SLOTS = 3
END = bytes(8)
APART = 16
"""The slots from one counter to the next. CPUs fetch cache lines in pairs."""

_POLLS_BEFORE_YIELDING = 8192
"""A fraction of a millisecond. Yielding to another process loses a whole time slice."""

# Tasks are numbered through all the launches, so that counters only rise and need no resetting.
_SOURCE = f"""
define void @polykern_team(ptr %block) nounwind {{
start:
  %yield = load ptr, ptr %block
  %rank.slot = getelementptr i64, ptr %block, i64 1
  %threads.slot = getelementptr i64, ptr %block, i64 2
  %arrivals = getelementptr i64, ptr %block, i64 3
  %finished = getelementptr [{APART} x i64], ptr %block, i64 1
  %claims = getelementptr [{APART} x i64], ptr %block, i64 2
  %rank.function = load ptr, ptr %rank.slot
  %threads = load i64, ptr %threads.slot
  %records = getelementptr [{APART} x i64], ptr %claims, i64 %threads
  %is.alone = icmp eq i64 %threads, 1
  %has.rank = icmp ne ptr %rank.function, null
  br i1 %has.rank, label %ask, label %arrive
ask:
  %narrow.rank = call i32 %rank.function()
  %told = zext i32 %narrow.rank to i64
  br label %next
arrive:
  %arrival = atomicrmw add ptr %arrivals, i64 1 monotonic
  br label %next
next:
  %rank = phi i64 [%told, %ask], [%arrival, %arrive], [%rank, %advance]
  %record = phi ptr [%records, %ask], [%records, %arrive], [%following, %advance]
  %before = phi i64 [0, %ask], [0, %arrive], [%goal, %advance]
  %kernel = load ptr, ptr %record
  %has.ended = icmp eq ptr %kernel, null
  br i1 %has.ended, label %leave, label %read
read:
  %tasks.slot = getelementptr i64, ptr %record, i64 1
  %length.slot = getelementptr i64, ptr %record, i64 2
  %parameters = getelementptr i64, ptr %record, i64 {RECORD_SLOTS}
  %tasks = load i64, ptr %tasks.slot
  %length = load i64, ptr %length.slot
  %goal = add i64 %before, %tasks
  br i1 %is.alone, label %alone, label %work
alone:
  call void %kernel(ptr %parameters, i64 0, i64 %tasks)
  br label %advance
work:
  %turn = phi i64 [0, %read], [%later, %check]
  %place = add i64 %rank, %turn
  %owner = urem i64 %place, %threads
  %neighbour = add i64 %owner, 1
  %claim = getelementptr [{APART} x i64], ptr %claims, i64 %owner
  %low = call i64 @edge(i64 %owner, i64 %threads, i64 %tasks)
  %high = call i64 @edge(i64 %neighbour, i64 %threads, i64 %tasks)
  %ran = call i64 @drain(ptr %kernel, ptr %parameters, ptr %claim, i64 %before, i64 %low, i64 %high)
  %was.idle = icmp eq i64 %ran, 0
  br i1 %was.idle, label %check, label %report
report:
  atomicrmw add ptr %finished, i64 %ran release
  br label %check
check:
  %later = add i64 %turn, 1
  %so.far = load atomic i64, ptr %finished acquire, align 8
  %is.open = icmp slt i64 %so.far, %goal
  %has.others = icmp slt i64 %later, %threads
  %helps = and i1 %is.open, %has.others
  br i1 %helps, label %work, label %poll
poll:
  %polls = phi i64 [0, %check], [%more, %wait], [%more, %give.way]
  %count = load atomic i64, ptr %finished acquire, align 8
  %is.running = icmp slt i64 %count, %goal
  br i1 %is.running, label %wait, label %advance
wait:
  {linker.PAUSE}
  %more = add i64 %polls, 1
  %is.long = icmp ugt i64 %more, {_POLLS_BEFORE_YIELDING}
  br i1 %is.long, label %give.way, label %poll
give.way:
  call i32 %yield()
  br label %poll
advance:
  %following = getelementptr i64, ptr %parameters, i64 %length
  br label %next
leave:
  ret void
}}

; Where a thread's stretch starts. Rounding up gives a lone task to the caller.
define internal i64 @edge(i64 %rank, i64 %threads, i64 %tasks) nounwind {{
  %product = mul i64 %rank, %tasks
  %spare = sub i64 %threads, 1
  %rounded = add i64 %product, %spare
  %edge = udiv i64 %rounded, %threads
  ret i64 %edge
}}

; Claims and runs a third of what is left of a stretch, until nothing is. Gives how many it ran.
define internal i64 @drain(ptr %kernel, ptr %parameters, ptr %claim, i64 %before, i64 %low,
                           i64 %high) nounwind {{
start:
  br label %look
look:
  %ran = phi i64 [0, %start], [%ran, %try], [%total, %run]
  %seen = load atomic i64, ptr %claim monotonic, align 8
  %claimed = sub i64 %seen, %before
  %first = call i64 @llvm.smax.i64(i64 %claimed, i64 %low)
  %left = sub i64 %high, %first
  %is.empty = icmp sle i64 %left, 0
  br i1 %is.empty, label %leave, label %try
try:
  %rounded = add i64 %left, 2
  %taken = udiv i64 %rounded, 3
  %stop = add i64 %first, %taken
  %wanted = add i64 %before, %stop
  %outcome = cmpxchg ptr %claim, i64 %seen, i64 %wanted monotonic monotonic
  %is.ours = extractvalue {{i64, i1}} %outcome, 1
  br i1 %is.ours, label %run, label %look
run:
  call void %kernel(ptr %parameters, i64 %first, i64 %stop)
  %total = add i64 %ran, %taken
  br label %look
leave:
  ret i64 %ran
}}

declare i64 @llvm.smax.i64(i64, i64)
"""
LOOP = linker.Stub("polykern_team", _SOURCE)

STRANDS = linker.Stub(
    "polykern_strands",
    """
define void @polykern_strands(ptr %parameters, i64 %first, i64 %stop) nounwind {
start:
  %loop = load ptr, ptr %parameters
  br label %run
run:
  %task = phi i64 [%first, %start], [%next, %run]
  %next = add i64 %task, 1
  %slot = getelementptr i64, ptr %parameters, i64 %next
  %offset = load i64, ptr %slot
  %block = getelementptr i64, ptr %parameters, i64 %offset
  call void %loop(ptr %block)
  %is.last = icmp sge i64 %next, %stop
  br i1 %is.last, label %leave, label %run
leave:
  ret void
}
""",
)
"""A kernel each of whose tasks is a whole block for one thread. Its parameters are the address of
`LOOP`, the slot among them at which each block starts, and the blocks."""


def header(threads: int, give_way: int, rank: int = 0) -> bytes:
    """The last two are the addresses of `sched_yield` and of `omp_get_thread_num`.

    Without the second, threads own the stretches in the order of their arrival.
    """
    return struct.pack("3q", give_way, rank, threads).ljust(8 * APART * (2 + threads), b"\0")
