"""LLVM IR for CPUs.

The entry point takes the kernel's parameters in 8-byte slots, and runs a range of its tasks.
"""

from __future__ import annotations

from polykern.backends.llvm.emitter import Emitter, Operand, overload, stored_type, vector_of
from polykern.core.dtypes import DType, f32, f64
from polykern.core.integers import floor_power_of_two
from polykern.ir.nodes import LOCAL_ALIGNMENT, Node
from polykern.ir.operations import MAX_LANES

ENTRY = "polykern_kernel"

_PAGE = 4096
_SUBNORMAL_CLASSES, _X86_SUBNORMAL_CLASS = 0x90, 0x20

# The caller's thread may flush subnormals to zero, or round in another direction. The work is a
# function of its own, or LLVM could move arithmetic to outside the change of mode.
_X86_MODE = """\
  %saved = alloca i32
  %standard = alloca i32
  store i32 8064, ptr %standard
  call void @llvm.x86.sse.stmxcsr(ptr %saved)
  %mode = load i32, ptr %saved
  %controls = and i32 %mode, 65472
  %differs = icmp ne i32 %controls, 8064
  br i1 %differs, label %change, label %keep
change:
  call void @llvm.x86.sse.ldmxcsr(ptr %standard)
  call void @work(ptr %block, i64 %first, i64 %stop)
  call void @llvm.x86.sse.ldmxcsr(ptr %saved)
  ret void"""
_X86_INTRINSICS = "declare void @llvm.x86.sse.stmxcsr(ptr)\ndeclare void @llvm.x86.sse.ldmxcsr(ptr)"
_ARM_MODE = """\
  %mode = call i64 @llvm.aarch64.get.fpcr()
  %differs = icmp ne i64 %mode, 0
  br i1 %differs, label %change, label %keep
change:
  call void @llvm.aarch64.set.fpcr(i64 0)
  call void @work(ptr %block, i64 %first, i64 %stop)
  call void @llvm.aarch64.set.fpcr(i64 %mode)
  ret void"""
_ARM_INTRINSICS = "declare i64 @llvm.aarch64.get.fpcr()\ndeclare void @llvm.aarch64.set.fpcr(i64)"

_MODULE = """\
@zeros = private constant [{zeros} x i8] zeroinitializer, align 64
{declarations}

define void @{entry}(ptr %block, i64 %first, i64 %stop) nounwind {{
{in_standard_mode}
keep:
  tail call void @work(ptr %block, i64 %first, i64 %stop)
  ret void
}}

define private void @work(ptr %block, i64 %first, i64 %stop) #0 {{
entry:
{allocas}
  %counter = alloca i64
  store i64 %first, ptr %counter
  br label %next
next:
  ; Volatile, so that LLVM spends no time on this loop and moves nothing out of it.
  %task = load volatile i64, ptr %counter
  %following = add i64 %task, 1
  store volatile i64 %following, ptr %counter
  %more = icmp slt i64 %task, %stop
  br i1 %more, label %work, label %leave
work:
{body}
  br label %next
leave:
  ret void
}}

attributes #0 = {{ noinline nounwind "no-builtins" "probe-stack"="inline-asm" }}
"""


def _is_bitwise(node: Node) -> bool:
    while node.op in ("bitcast", "abs", "neg"):
        node = node.args[0]
    return node.op in ("and", "or", "xor")


class CpuEmitter(Emitter):
    def module(self) -> str:
        places = range(len(self.function.params))
        slots = [self.assign("ptr", f"getelementptr i64, ptr %block, i64 {i}") for i in places]
        self.emit_params([self.assign("i64", f"load i64, {slot}") for slot in slots])
        self.emit_region(self.function.body)
        is_arm = self.target.name == "neon"
        self.declarations[_ARM_INTRINSICS if is_arm else _X86_INTRINSICS] = None
        return _MODULE.format(
            in_standard_mode=_ARM_MODE if is_arm else _X86_MODE,
            zeros=8 * MAX_LANES,
            declarations="\n".join(self.declarations),
            entry=ENTRY,
            allocas="\n".join(self.allocas),
            body="\n".join(self.lines),
        )

    def pointer_type(self, holder: str) -> str:
        return "ptr"

    def emit_task_id(self, node: Node) -> Operand:
        return Operand("i64", "%task")

    def emit_local(self, node: Node) -> Operand:
        return self.alloca(f"[{node.attr[1]} x {stored_type(node.type.dtype)}]", LOCAL_ALIGNMENT)

    def emit_prefetch(self, node: Node, pointer: Operand) -> None:
        for_reading, into_level_two, as_data = (Operand("i32", flag) for flag in "021")
        self.call("void", "llvm.prefetch.p0", pointer, for_reading, into_level_two, as_data)

    def emit_move(self, node: Node, dest: Operand, source: Operand, count: Operand) -> None:
        size = self.assign("i64", f"mul {count}, {node.args[0].type.dtype.itemsize}")
        registers = "={di},={si},={cx},0,1,2,~{memory}"
        move = f'call {{ptr, ptr, i64}} asm sideeffect "rep movsb", "{registers}"'
        self.assign("{ptr, ptr, i64}", f"{move}({dest}, {source}, {size})")

    def emit_dot_pairs(self, node: Node, left: Operand, right: Operand, total: Operand) -> Operand:
        factors = (self.cast("bitcast", side, vector_of("bfloat", 32)) for side in (left, right))
        return self.call(total.type, "llvm.x86.avx512bf16.dpbf16ps.512", total, *factors)

    def emit_select(
        self, node: Node, condition: Operand, chosen: Operand, other: Operand
    ) -> Operand:
        """LLVM 22 can give AVX-512's ternary logic the wrong table when it also takes the mask."""
        dtype, lanes, _ = node.type
        if self.target.name.startswith("avx512") and lanes > 1 and dtype.itemsize >= 4:
            chosen, other = (
                self._fenced(value, dtype, lanes) if _is_bitwise(source) else value
                for source, value in zip(node.args[1:], (chosen, other), strict=True)
            )
        return super().emit_select(node, condition, chosen, other)

    def _fenced(self, value: Operand, dtype: DType, lanes: int) -> Operand:
        """The same value, whose instruction LLVM cannot merge with those that read it."""
        floats = vector_of("float" if dtype.itemsize == 4 else "double", lanes)
        name = f"llvm.arithmetic.fence.v{lanes}f{dtype.bits}"
        fenced = self.call(floats, name, self.cast("bitcast", value, floats))
        return self.cast("bitcast", fenced, value.type)

    def emit_settle(self, node: Node, value: Operand) -> None:
        """Empty assembly that reads the value. Only a whole register can be its operand."""
        dtype, lanes, _ = node.args[0].type
        size = lanes * dtype.itemsize
        if dtype in (f32, f64) and size in (16, 32, 64) and size <= self.target.vector_bytes:
            register = {"neon": "w", "sse2": "x"}.get(self.target.name, "v")
            self.do(
                f'call void asm sideeffect "", "{register}"({value}) memory(inaccessiblemem: write)'
            )

    def read(self, node: Node, pointer: Operand, guard: Operand | None) -> Operand:
        dtype, lanes, _ = node.type
        if guard is not None and node.attr.counted:
            return self._read_first(dtype, lanes, pointer, guard)
        if guard is not None:  # a conditional move, where a branch would mispredict
            pointer = self.assign("ptr", f"select {guard}, {pointer}, ptr @zeros")
        held = stored_type(dtype, lanes)
        return self.assign(held, f"load {held}, {pointer}, align 1")

    def write(self, node: Node, pointer: Operand, value: Operand, guard: Operand | None) -> None:
        if guard is None:
            self.do(f"store {value}, {pointer}, align 1")
        elif node.attr.counted:
            self._write_first(node.args[0].type.dtype, node.attr.lanes, pointer, value, guard)
        else:
            with self.only_if(guard):
                self.do(f"store {value}, {pointer}, align 1")

    def _limited(self, count: Operand, lanes: int) -> Operand:
        count = self.cast("sext", count, "i64")
        count = self.call("i64", "llvm.smin.i64", count, Operand("i64", str(lanes)))
        return self.call("i64", "llvm.smax.i64", count, Operand("i64", "0"))

    def _first_lanes(self, count: Operand, lanes: int, bits: int) -> Operand:
        element = f"i{max(bits, 16 if lanes > 127 else 8)}"
        limit = self.splat(self.cast("trunc", count, element), lanes)
        positions = self.constant(element, range(lanes))
        return self.assign(vector_of("i1", lanes), f"icmp slt {positions}, {limit.name}")

    def _read_first(self, dtype: DType, lanes: int, pointer: Operand, count: Operand) -> Operand:
        held, element = stored_type(dtype, lanes), stored_type(dtype)
        count = self._limited(count, lanes)
        mask, zeros = self._first_lanes(count, lanes, dtype.bits), Operand(held, "zeroinitializer")
        if "masks" in self.target.features or (self.target.name == "avx2" and dtype.itemsize >= 4):
            name = f"llvm.masked.load.{overload(dtype, lanes)}.p0"
            return self.call(held, name, pointer, Operand("i32", "1"), mask, zeros)
        # Reading on past the count cannot fault while it stays in the first element's page.
        in_page = self.assign("i64", f"and {self.cast('ptrtoint', pointer, 'i64')}, {_PAGE - 1}")
        crosses = self.assign("i1", f"icmp ugt {in_page}, {_PAGE - lanes * dtype.itemsize}")
        risky = self.assign("i1", f"or {crosses}, {self.assign('i1', f'icmp eq {count}, 0').name}")
        copy = self.alloca(held)
        with self.only_if(risky, rare=True):
            self.do(f"store {zeros}, {copy}")
            position = self.alloca("i64")
            self.do(f"store i64 0, {position}")
            with self.repeating():
                lane = self.assign("i64", f"load i64, {position}")
                self.leave_unless(self.assign("i1", f"icmp slt {lane}, {count.name}"))
                source, destination = (
                    self.assign("ptr", f"getelementptr {element}, {base}, {lane}")
                    for base in (pointer, copy)
                )
                item = self.assign(element, f"load {element}, {source}, align 1")
                self.do(f"store {item}, {destination}, align 1")
                self.do(f"store {self.assign('i64', f'add {lane}, 1')}, {position}")
        source = self.assign("ptr", f"select {risky}, {copy}, {pointer}")
        loaded = self.assign(held, f"load volatile {held}, {source}, align 1")
        return self.assign(held, f"select {mask}, {loaded}, {zeros}")

    def _write_first(
        self, dtype: DType, lanes: int, pointer: Operand, value: Operand, count: Operand
    ) -> None:
        count = self._limited(count, lanes)
        if "masks" in self.target.features:
            mask = self._first_lanes(count, lanes, dtype.bits)
            name = f"llvm.masked.store.{overload(dtype, lanes)}.p0"
            self.call("void", name, value, pointer, Operand("i32", "1"), mask)
            return
        # One plain store for each set bit of the count: AVX2's masked store is microcoded on AMD.
        element, width = stored_type(dtype), floor_power_of_two(lanes)
        while width:
            bit = self.assign("i64", f"and {count}, {width}")
            wanted = self.assign("i1", f"icmp ne {bit}, 0")
            with self.only_if(wanted):
                self.do(f"store {self.shuffle(element, [value], range(width))}, {pointer}, align 1")
            rest = self.shuffle(element, [value], [(i + width) % lanes for i in range(lanes)])
            value = self.assign(value.type, f"select {wanted}, {rest}, {value}")
            pointer = self.assign("ptr", f"getelementptr {element}, {pointer}, {bit}")
            width //= 2

    def narrow_to_bfloat16(self, single: Operand, lanes: int) -> Operand:
        """AVX512-BF16's instruction, except for subnormals, which it would flush to zero."""
        halves, words = vector_of("i16", lanes), vector_of("i32", lanes)
        result = self.alloca(halves)
        native = self.cast("fptrunc", single, vector_of("bfloat", lanes))
        self.do(f"store {self.cast('bitcast', native, halves)}, {result}")
        name = f"llvm.is.fpclass.v{lanes}f32" if lanes > 1 else "llvm.is.fpclass.f32"
        classes = _SUBNORMAL_CLASSES
        if lanes == 16:  # one instruction, where LLVM would make three of the portable form
            name, classes = "llvm.x86.avx512.fpclass.ps.512", _X86_SUBNORMAL_CLASS
        subnormal = self.call(vector_of("i1", lanes), name, single, Operand("i32", str(classes)))
        any_subnormal = self.assign(
            "i1", f"icmp ne {self.cast('bitcast', subnormal, f'i{lanes}')}, 0"
        )
        with self.only_if(any_subnormal, rare=True):
            sixteen, one, bias = (self.constant("i32", [n] * lanes).name for n in (16, 1, 0x7FFF))
            bits = self.cast("bitcast", single, words)
            odd = self.assign(words, f"and {self.assign(words, f'lshr {bits}, {sixteen}')}, {one}")
            total = self.assign(
                words, f"add {self.assign(words, f'add {bits}, {bias}')}, {odd.name}"
            )
            exact = self.cast("trunc", self.assign(words, f"lshr {total}, {sixteen}"), halves)
            flushed = self.assign(halves, f"load {halves}, {result}")
            self.do(
                f"store {self.assign(halves, f'select {subnormal}, {exact}, {flushed}')}, {result}"
            )
        return self.assign(halves, f"load {halves}, {result}")
