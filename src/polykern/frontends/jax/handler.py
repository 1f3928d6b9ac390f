"""The LLVM IR of the function that XLA calls, which runs a program's launches without Python."""

from __future__ import annotations

import re
import string

from polykern.backends.cpu.sharing import APART, RECORD_SLOTS
from polykern.backends.llvm.linker import Stub
from polykern.frontends.jax import abi

BUCKETS = 4096
ENVIRONMENT = (
    *("buckets", "most_threads", "unknown_program", "failed_launch", "running"),
    *("calloc", "free", "sched_yield", "snprintf", "team_loop"),
)
"""What a handler needs the address of. Its source holds none, so the disk cache can keep it."""

# The sources use some shorthand. `field %base Name` is the address of a field in abi.OFFSETS, and
# `slot %base n` that of an 8-byte slot; `read TYPE` before either loads it. `%name = known` is that
# member of the environment. `%x = xla Name(...)` calls XLA; %x.name is the address of an argument.

_SHARED = """
@environment = internal global ptr null

define ptr @polykern_connect(ptr %environment) #0 {
  store ptr %environment, ptr @environment
  ret ptr @handle
}

define internal ptr @handle(ptr %frame) #0 {
  %extension = read ptr field %frame CallFrame.extension_start
  %plain = icmp eq ptr %extension, null
  br i1 %plain, label %staged, label %extended
extended:
  %type = read i32 field %extension Metadata_Extension.extension_base.type
  %asks = icmp eq i32 %type, $METADATA_EXTENSION
  br i1 %asks, label %describe, label %staged
describe:
  %metadata = read ptr field %extension Metadata_Extension.metadata
  %version = field %metadata Metadata.api_version.struct_size
  %unused = field %metadata Metadata.api_version.extension_start
  %major = field %metadata Metadata.api_version.major_version
  %minor = field %metadata Metadata.api_version.minor_version
  %traits = field %metadata Metadata.traits
  store i64 $VERSION_BYTES, ptr %version
  store ptr null, ptr %unused
  store i32 $MAJOR, ptr %major
  store i32 $MINOR, ptr %minor
  store i32 $TRAITS, ptr %traits
  ret ptr null
staged:
  %stage = read i32 field %frame CallFrame.stage
  %executes = icmp eq i32 %stage, $EXECUTE_STAGE
  br i1 %executes, label %execute, label %idle
execute:
  call void @count(i64 1)
  %error = call ptr @execute(ptr %frame)
  call void @count(i64 -1)
  ret ptr %error
idle:
  ret ptr null
}

define internal ptr @run(ptr %frame, i64 %device, i64 %resource) #0 {
entry:
  %attributes = read ptr field %frame CallFrame.attrs.attrs
  %attribute = load ptr, ptr %attributes
  %value = read ptr field %attribute Scalar.value
  %key = load i64, ptr %value
  %bucket = urem i64 %key, $BUCKETS
  %buckets = known
  %head = slot %buckets %bucket
  br label %follow
follow:
  %link = phi ptr [%head, %entry], [%program, %compare]
  %program = load atomic ptr, ptr %link acquire, align 8
  %missing = icmp eq ptr %program, null
  br i1 %missing, label %unknown, label %compare
compare:
  %its.key = read i64 slot %program 1
  %its.device = read i64 slot %program 2
  %count = read i64 slot %program 3
  %first = slot %program 4
  %same.key = icmp eq i64 %its.key, %key
  %same.device = icmp eq i64 %its.device, %device
  %found = and i1 %same.key, %same.device
  br i1 %found, label %each, label %follow
each:
  %left = phi i64 [%count, %compare], [%fewer, %start]
  %launch = phi ptr [%first, %compare], [%following, %start]
  %finished = icmp eq i64 %left, 0
  br i1 %finished, label %done, label %start
start:
  %function = read ptr slot %launch 0
  %detail = read i64 slot %launch 1
  %size = read i64 slot %launch 2
  %pairs = slot %launch 3
  %status = call i32 @launch(ptr %frame, i64 %resource, ptr %function, i64 %detail, ptr %pairs,
                             i64 %size)
  %following = getelementptr [2 x i64], ptr %pairs, i64 %size
  %fewer = sub i64 %left, 1
  %launched = icmp eq i32 %status, 0
  br i1 %launched, label %each, label %failed
done:
  ret ptr null
unknown:
  %unknown_program = known
  %not.found = call ptr @error(ptr %frame, ptr %unknown_program, i64 $NOT_FOUND)
  ret ptr %not.found
failed:
  %text = alloca [128 x i8]
  %snprintf = known
  %failed_launch = known
  call i32 (ptr, i64, ptr, ...) %snprintf(ptr %text, i64 128, ptr %failed_launch, i32 %status)
  %internal = call ptr @error(ptr %frame, ptr %text, i64 $INTERNAL)
  ret ptr %internal
}

; Programs are freed only while no handler, and no job of one, is running.
define internal void @count(i64 %change) #0 {
  %running = known
  atomicrmw add ptr %running, i64 %change seq_cst
  ret void
}

define internal ptr @error(ptr %frame, ptr %message, i64 %code) #0 {
  %error = xla Error_Create(ptr %message, i64 %code)
  ret ptr %error
}

; Writes a launch's parameters. The call's buffers are its operands and then its results.
define internal void @fill(ptr %frame, ptr %pairs, i64 %size, ptr %parameters) #0 {
entry:
  %operand.count = read i64 field %frame CallFrame.args.size
  %operands = read ptr field %frame CallFrame.args.args
  %results = read ptr field %frame CallFrame.rets.rets
  br label %each
each:
  %place = phi i64 [0, %entry], [%next, %write]
  %more = icmp slt i64 %place, %size
  br i1 %more, label %take, label %done
take:
  %pair = getelementptr [2 x i64], ptr %pairs, i64 %place
  %index = read i64 slot %pair 0
  %constant = read i64 slot %pair 1
  %is.number = icmp slt i64 %index, 0
  br i1 %is.number, label %write, label %locate
locate:
  %is.operand = icmp slt i64 %index, %operand.count
  %result.index = sub i64 %index, %operand.count
  %as.operand = slot %operands %index
  %as.result = slot %results %result.index
  %listed = select i1 %is.operand, ptr %as.operand, ptr %as.result
  %buffer = load ptr, ptr %listed
  %address = read i64 field %buffer Buffer.data
  br label %write
write:
  %base = phi i64 [0, %take], [%address, %locate]
  %parameter = add i64 %base, %constant
  %destination = slot %parameters %place
  store i64 %parameter, ptr %destination
  %next = add i64 %place, 1
  br label %each
done:
  ret void
}

attributes #0 = { nounwind "no-builtins" }
"""

_CUDA = """
define internal ptr @execute(ptr %frame) #0 {
  %context = read ptr field %frame CallFrame.ctx
  %no.stream = xla Stream_Get(ptr %context, ptr null)
  %no.device = xla DeviceOrdinal_Get(ptr %context, i64 0)
  %has.stream = icmp eq ptr %no.stream, null
  %refusal = select i1 %has.stream, ptr %no.device, ptr %no.stream
  %ready = icmp eq ptr %refusal, null
  br i1 %ready, label %run, label %refused
run:
  %stream = load i64, ptr %no.stream.stream
  %ordinal = load i32, ptr %no.device.device_ordinal
  %device = sext i32 %ordinal to i64
  %error = call ptr @run(ptr %frame, i64 %device, i64 %stream)
  ret ptr %error
refused:
  ret ptr %refusal
}

define internal i32 @launch(ptr %frame, i64 %stream, ptr %function, i64 %fixed, ptr %pairs,
                            i64 %size) #0 {
  %slots = add i64 %size, 1
  %call = alloca i64, i64 %slots
  store i64 %stream, ptr %call
  %parameters = slot %call 1
  call void @fill(ptr %frame, ptr %pairs, i64 %size, ptr %parameters)
  %header = inttoptr i64 %fixed to ptr
  %status = call i32 %function(ptr %header, ptr %call)
  ret i32 %status
}
"""

# The caller works too, and never waits for a helper to start, since every thread of XLA's pool may
# be in a call of its own. A late helper finds no task, but it reads the job, so the last frees it.
# A job is its count of users, and a block for the loop of `sharing`.
_CPU = """
define internal ptr @execute(ptr %frame) #0 {
entry:
  %context = read ptr field %frame CallFrame.ctx
  %pool = alloca i64
  store i64 1, ptr %pool
  %no.pool = xla ThreadPool_NumThreads(ptr %context, ptr %pool)
  call void @discard(ptr %frame, ptr %no.pool)
  %available = load i64, ptr %pool
  %most_threads = known
  %allowed = load atomic i64, ptr %most_threads monotonic, align 8
  %threads = call i64 @llvm.smin.i64(i64 %available, i64 %allowed)
  %error = call ptr @run(ptr %frame, i64 0, i64 %threads)
  ret ptr %error
}

define internal i32 @launch(ptr %frame, i64 %threads, ptr %kernel, i64 %tasks, ptr %pairs,
                            i64 %size) #0 {
entry:
  %wanted = call i64 @llvm.smin.i64(i64 %threads, i64 %tasks)
  %owners = call i64 @llvm.smax.i64(i64 %wanted, i64 1)
  %counters = mul i64 %owners, $APART
  %varying = add i64 %counters, %size
  %slots = add i64 %varying, $JOB_SLOTS
  %calloc = known
  %job = call ptr %calloc(i64 %slots, i64 8)
  %no.memory = icmp eq ptr %job, null
  br i1 %no.memory, label %failed, label %begin
begin:
  %block = slot %job 1
  %its.owners = slot %block 2
  %claims = getelementptr [$APART x i64], ptr %block, i64 2
  %record = slot %claims %counters
  %its.tasks = slot %record 1
  %its.size = slot %record 2
  %parameters = slot %record $RECORD_SLOTS
  %sched_yield = known
  call void @count(i64 1)
  store i64 1, ptr %job
  store ptr %sched_yield, ptr %block
  store i64 %owners, ptr %its.owners
  store ptr %kernel, ptr %record
  store i64 %tasks, ptr %its.tasks
  store i64 %size, ptr %its.size
  call void @fill(ptr %frame, ptr %pairs, i64 %size, ptr %parameters)
  %context = read ptr field %frame CallFrame.ctx
  br label %recruit
recruit:
  %team = phi i64 [1, %begin], [%larger, %schedule]
  %short = icmp slt i64 %team, %wanted
  br i1 %short, label %schedule, label %work
schedule:
  atomicrmw add ptr %job, i64 1 monotonic
  %refusal = xla ThreadPool_Schedule(ptr %context, ptr @help, ptr %job)
  %larger = add i64 %team, 1
  %scheduled = icmp eq ptr %refusal, null
  br i1 %scheduled, label %recruit, label %refused
refused:
  call void @discard(ptr %frame, ptr %refusal)
  call void @release(ptr %job)
  br label %work
work:
  call void @help(ptr %job)
  ret i32 0
failed:
  ret i32 -1
}

define internal void @help(ptr %job) #0 {
  %team_loop = known
  %block = slot %job 1
  call void %team_loop(ptr %block)
  call void @release(ptr %job)
  ret void
}

define internal void @release(ptr %job) #0 {
  %users = atomicrmw sub ptr %job, i64 1 acq_rel
  %last = icmp eq i64 %users, 1
  br i1 %last, label %unused, label %done
unused:
  %free = known
  call void %free(ptr %job)
  call void @count(i64 -1)
  br label %done
done:
  ret void
}

define internal void @discard(ptr %frame, ptr %error) #0 {
  %none = icmp eq ptr %error, null
  br i1 %none, label %done, label %destroy
destroy:
  %nothing = xla Error_Destroy(ptr %error)
  br label %done
done:
  ret void
}

declare i64 @llvm.smin.i64(i64, i64)
declare i64 @llvm.smax.i64(i64, i64)
"""


def _stub(device_source: str, traits: int) -> Stub:
    values = {**vars(abi), "TRAITS": traits, "BUCKETS": BUCKETS}
    values |= {"APART": APART, "RECORD_SLOTS": RECORD_SLOTS}
    values["JOB_SLOTS"] = 1 + 2 * APART + RECORD_SLOTS + 1
    source = string.Template(_expanded(_SHARED + device_source)).substitute(values)
    return Stub("polykern_connect", source)


def _expanded(text: str) -> str:
    for place, name in enumerate(ENVIRONMENT):
        loads = f"%{name}.list = load ptr, ptr @environment\n  %{name} = read ptr slot %{name}.list"
        text = text.replace(f"%{name} = known", f"{loads} {place}")
    text = re.sub(r"(%\S+) = xla (\w+)\((.*)\)", _call_of_xla, text)
    text = re.sub(r"(%\S+) = read (\w+) (.*)", r"\1.at = \3\n  \1 = load \2, ptr \1.at", text)
    text = re.sub(r"= slot (\S+) (\S+)", r"= getelementptr i64, ptr \1, i64 \2", text)
    return re.sub(
        r"= field (\S+) (\S+)",
        lambda found: f"= getelementptr i8, ptr {found[1]}, i64 {abi.OFFSETS[found[2]]}",
        text,
    )


def _call_of_xla(found: re.Match[str]) -> str:
    result, function, given = found.groups()
    names = ("struct_size", "extension_start", *abi.ARGUMENTS[function])
    values = (f"i64 {8 * len(names)}", "ptr null", *given.split(", "))
    lines = [f"{result}.arguments = alloca [{len(names)} x i64]"]
    for place, (name, value) in enumerate(zip(names, values, strict=True)):
        lines.append(f"{result}.{name} = slot {result}.arguments {place}")
        lines.append(f"store {value}, ptr {result}.{name}")
    lines += [
        f"{result}.api = read ptr field %frame CallFrame.api",
        f"{result}.function = read ptr field {result}.api Api.XLA_FFI_{function}",
        f"{result} = call ptr {result}.function(ptr {result}.arguments)",
    ]
    return "\n  ".join(lines)


STUBS = {"cpu": _stub(_CPU, 0), "cuda": _stub(_CUDA, abi.CAPTURABLE)}
"""Each takes the addresses of ENVIRONMENT, in slots that outlive it, and gives the handler."""
