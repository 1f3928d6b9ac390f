"""LLVM IR for NVIDIA GPUs. What LLVM would turn into branches is written as predicated PTX."""

from __future__ import annotations

import re
from collections.abc import Sequence

from polykern.backends.llvm.emitter import Emitter, Operand, stored_type, vector_of
from polykern.core.dtypes import bf16, f32
from polykern.core.targets import Target
from polykern.ir.nodes import Function, Node, Type, local_bytes

_REGISTERS = {"i1": "b", "i16": "h", "i32": "r", "i64": "l", "float": "f", "ptr addrspace(1)": "l"}
_NEGATIVE_ZERO, _INFINITY = 0x80000000, 0x7F800000
_MOST_STATIC_BYTES = 48 << 10

_MODULE = """\
{declarations}

define ptx_kernel void @{entry}({params}) nounwind convergent
    "nvvm.maxntid"="{threads}"{resident} {{
entry:
{allocas}
{wait}
{body}
  ret void
}}

; LLVM 20 reads the block size from here, and later releases from the attribute.
!nvvm.annotations = !{{!0}}
!0 = !{{ptr @{entry}, !"maxntidx", i32 {threads}{resident_annotation}}}
!1 = !{{}}
"""

# Either compiler may move a read-only load above the wait, but not above a branch. Grids
# have one row, so this one is never taken.
_WAIT_FOR_EARLIER_KERNELS = """\
  %row = call i32 asm sideeffect "griddepcontrol.wait; mov.u32 $0, %ctaid.y;", "=r,~{memory}"()
  %stray = icmp ne i32 %row, 0
  br i1 %stray, label %leave, label %begin
leave:
  ret void
begin:"""


def entry_name(function: Function) -> str:
    """The name that profilers show."""
    return "polykern_" + re.sub(r"[^A-Za-z0-9]", "_", function.name)[:64]


def dynamic_bytes(function: Function) -> int:
    """The shared memory that a launch must ask for, because it is more than code may declare."""
    size = function.local_bytes
    return size if size > _MOST_STATIC_BYTES else 0


class CudaEmitter(Emitter):
    def __init__(self, function: Function, target: Target) -> None:
        super().__init__(function, target)
        self._is_dynamic = bool(dynamic_bytes(function))
        self._bytes_placed = 0
        self._fetch = ".L2::128B" * function.whole_lines
        self._registers: dict[Node, list[Operand]] = {}

    def module(self) -> str:
        slots = [Operand("i64", f"%param{i}") for i in range(len(self.function.params))]
        self.emit_params(slots)
        self.emit_region(self.function.body)
        resident = self.function.resident
        return _MODULE.format(
            resident=f' "nvvm.minctasm"="{resident}"' if resident else "",
            resident_annotation=f', !"minctasm", i32 {resident}' if resident else "",
            declarations="\n".join(self.declarations),
            entry=entry_name(self.function),
            params=", ".join(map(str, slots)),
            threads=self.function.threads,
            allocas="\n".join(self.allocas),
            wait=_WAIT_FOR_EARLIER_KERNELS * ("overlap" in self.target.features),
            body="\n".join(self.lines),
        )

    def pointer_type(self, holder: str) -> str:
        return "ptr addrspace(3)" if holder == "local" else "ptr addrspace(1)"

    def ptx(
        self,
        text: str,
        results: Sequence[str],
        operands: Sequence[Operand],
        *,
        ordered: bool = False,
        tied: int = 0,
        warp: bool = False,
    ) -> list[Operand]:
        """Inline PTX, whose $n count the results and then the operands.

        `ordered` keeps its place among memory accesses. The last `tied` operands are the
        first results' values on entry. With `warp`, all of a warp's threads run it together.
        """
        constraints = [f"={_REGISTERS[result]}" for result in results]
        constraints += [_REGISTERS[operand.type] for operand in operands]
        constraints[len(constraints) - tied :] = map(str, range(tied))
        returned = f"{{{', '.join(results)}}}" if len(results) > 1 else "".join(results) or "void"
        call = (
            f'call {returned} asm {"sideeffect" if ordered else ""} "{text}", '
            f'"{",".join(constraints + ["~{memory}"] * ordered)}"({", ".join(map(str, operands))})'
            f"{'' if ordered else ' nounwind willreturn memory(none)'}{' convergent' * warp}"
        )
        if not results:
            self.do(call)
            return []
        value = self.assign(returned, call)
        if len(results) == 1:
            return [value]
        return [self.assign(held, f"extractvalue {value}, {i}") for i, held in enumerate(results)]

    def _special_register(self, node: Node, name: str) -> Operand:
        value = self.call("i32", f"llvm.nvvm.read.ptx.sreg.{name}")
        return self.cast("zext", value, self.type_of(node.type))

    def emit_task_id(self, node: Node) -> Operand:
        return self._special_register(node, "ctaid.x")

    def emit_thread_id(self, node: Node) -> Operand:
        return self._special_register(node, "tid.x")

    def emit_barrier(self, node: Node) -> None:
        if self.function.uses_warpgroups:  # wgmma reads shared memory by another path
            self.ptx("fence.proxy.async.shared::cta;", [], [], ordered=True)
        self.do('call void asm sideeffect "bar.sync 0;", "~{memory}"() convergent')

    def emit_exchange(self, node: Node, value: Operand, lane: Operand) -> Operand:
        whole_warp, last_lane = Operand("i32", "-1"), Operand("i32", "31")
        word = self.cast("bitcast", value, "i32")
        moved = self.call("i32", "llvm.nvvm.shfl.sync.idx.i32", whole_warp, word, lane, last_lane)
        return self.cast("bitcast", moved, value.type)

    def emit_approximate_exp2(self, node: Node, value: Operand) -> Operand:
        name = "ex2" if node.op == "approximate_exp2" else "rcp"
        lanes = self.scatter("float", value, node.type.lanes)
        text = f"{name}.approx.ftz.f32 $0, $1;"
        return self.gather("float", [self.ptx(text, ["float"], [lane])[0] for lane in lanes])

    emit_approximate_reciprocal = emit_approximate_exp2

    def _split(self, node: Node, register: str) -> list[Operand]:
        """A vector's 32-bit parts. Those of the matrix instructions' results are already known."""
        if node in self._registers:
            return self._registers[node]
        count = node.type.lanes * node.type.dtype.itemsize // 4
        whole = self.cast("bitcast", self.values[node], vector_of(register, count))
        return self.scatter(register, whole, count)

    def _joined(self, node: Node, registers: list[Operand]) -> Operand:
        self._registers[node] = registers
        whole = self.gather(registers[0].type, registers)
        return self.cast("bitcast", whole, self.type_of(node.type))

    def _address(self, pointer: Node) -> tuple[Operand, int]:
        """A register for inline PTX, and an offset in bytes for the instruction to hold."""
        if pointer.type.holder == "global":
            return self.values[pointer], 0
        offset = 0
        while pointer.op == "offset" and pointer.args[1].op == "const":
            offset += pointer.args[1].attr[1] * pointer.type.dtype.itemsize
            pointer = pointer.args[0]
        return self.cast("ptrtoint", self.values[pointer], "i32"), offset

    def emit_load_matrices(self, node: Node, pointer: Operand) -> Operand:
        (count, transposed), (base, offset) = node.attr, self._address(node.args[0])
        name = f"ldmatrix.sync.aligned.m8n8.x{count}{'.trans' * transposed}.shared.b16"
        text = f"{name} {_list(0, count)}, [${count}+{offset}];"
        return self._joined(node, self.ptx(text, ["i32"] * count, [base], ordered=True, warp=True))

    def emit_transpose(self, node: Node, word: Operand) -> Operand:
        text = "movmatrix.sync.aligned.m8n8.trans.b16 $0, $1;"
        return self.ptx(text, ["i32"], [word], warp=True)[0]

    def emit_mma(self, node: Node, *operands: Operand) -> Operand:
        left, right, addend = map(self._split, node.args, ("i32", "i32", "float"))
        half = "bf16" if node.args[0].type.dtype is bf16 else "f16"
        name = f"mma.sync.aligned.m16n8k{4 * len(left)}.row.col.f32.{half}.{half}.f32"
        sizes = [4, len(left), len(right), 4]
        text = f"{name} {', '.join(_list(sum(sizes[:i]), n) for i, n in enumerate(sizes))};"
        return self._joined(node, self.ptx(text, ["float"] * 4, left + right + addend, warp=True))

    def emit_warpgroup_mma(self, node: Node, pointer: Operand, *operands: Operand) -> Operand:
        """One statement starts the products and waits for them, so no register is in flight."""
        left, sums = self._split(node.args[1], "i32"), self._split(node.args[2], "float")
        count, half = len(sums), "bf16" if node.args[1].type.dtype is bf16 else "f16"
        # A descriptor counts in 16 bytes: the address, and the steps between 8x8 blocks across
        # the matrix and down it.
        address = self.assign("i32", f"lshr {self.cast('ptrtoint', pointer, 'i32')}, 4")
        address = self.assign("i32", f"and {address}, {(1 << 14) - 1}")
        name = f"wgmma.mma_async.sync.aligned.m64n{2 * count}k16.f32.{half}.{half}"
        text, descriptors = "wgmma.fence.sync.aligned; ", []
        for part in range(len(left) // 4):
            low = self.assign("i32", f"add {address}, {4 * count * part + (2 * count << 16)}")
            descriptors.append(self.assign("i64", f"or {self.cast('zext', low, 'i64')}, {8 << 32}"))
            factors = f"{_list(count + 4 * part, 4)}, ${count + len(left) + part}"
            text += f"{name} {_list(0, count)}, {factors}, 1, 1, 1, 0; "
        text += "wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0;"
        given = [*left, *descriptors, *sums]
        found = self.ptx(text, ["float"] * count, given, ordered=True, tied=count, warp=True)
        return self._joined(node, found)

    def emit_copy(
        self, node: Node, dest: Operand, source: Operand, guard: Operand | None = None
    ) -> None:
        size, (base, offset) = (
            node.attr * node.args[0].type.dtype.itemsize,
            self._address(node.args[0]),
        )
        # Only whole 16 bytes may go round the first-level cache.
        cache = "cg" if size == 16 and node.op == "copy" else "ca"
        name = f"cp.async.{cache}.shared.global{self._fetch}"
        text = f"{name} [$0+{offset}], [$1], {size}"
        if guard is None:
            self.ptx(f"{text};", [], [base, source], ordered=True)
        else:
            read = self.assign("i32", f"select {guard}, i32 {size}, i32 0")
            self.ptx(f"{text}, $2;", [], [base, source, read], ordered=True)

    emit_cached_copy = emit_copy

    def emit_commit_copies(self, node: Node) -> None:
        self.ptx("cp.async.commit_group;", [], [], ordered=True)

    def emit_wait_for_copies(self, node: Node) -> None:
        self.ptx(f"cp.async.wait_group {node.attr};", [], [], ordered=True)

    def emit_prefetch(self, node: Node, pointer: Operand) -> None:
        self.ptx("prefetch.global.L2 [$0];", [], [pointer], ordered=True)

    def emit_local(self, node: Node) -> Operand:
        if self._is_dynamic:
            self.declarations["@dynamic = external addrspace(3) global [0 x i8], align 16"] = None
            start, self._bytes_placed = self._bytes_placed, self._bytes_placed + local_bytes(node)
            pointer = self.pointer_type("local")
            return self.assign(pointer, f"getelementptr i8, {pointer} @dynamic, i32 {start}")
        name, held = self.fresh("@shared"), f"[{node.attr[1]} x {stored_type(node.type.dtype)}]"
        self.declarations[f"{name} = internal addrspace(3) global {held} undef, align 16"] = None
        return Operand(self.pointer_type("local"), name)

    def emit_select(
        self, node: Node, condition: Operand, chosen: Operand, other: Operand
    ) -> Operand:
        """where(c, fma(a, b, s), s) is one predicated instruction, and a clamp one, not two."""
        if (limit := _limit(node)) and "bfloat16" in self.target.features:  # both came with sm_80
            lanes = [self.scatter("float", each, node.type.lanes) for each in (other, chosen)]
            text = f"{limit}.NaN.f32 $0, $1, $2;"
            limited = [self.ptx(text, ["float"], pair)[0] for pair in zip(*lanes, strict=True)]
            return self.gather("float", limited)
        _, product, kept = node.args
        if product.op != "fma" or product.args[2] is not kept or condition.type != "i1":
            return super().emit_select(node, condition, chosen, other)
        if node.type != Type(f32, node.type.lanes):
            return super().emit_select(node, condition, chosen, other)
        lanes = [self.scatter("float", self.values[arg], node.type.lanes) for arg in product.args]
        sums = [
            self.ptx("@$1 fma.rn.f32 $0, $2, $3, $0;", ["float"], [condition, *lane], tied=1)[0]
            for lane in zip(*lanes, strict=True)
        ]
        return self.gather("float", sums)

    def emit_shl(self, node: Node, value: Operand, amount: Operand) -> Operand:
        """LLVM 22 folds a guard on a 64-bit amount into the shift, after dropping its high half."""
        dtype, lanes, _ = node.type
        if dtype.itemsize < 8 or node.args[1].op == "const":
            return self.from_table(node, value, amount)
        kind = "b" if node.op == "shl" else "s" if dtype.kind == "int" else "u"
        text = f"{node.op}.{kind}64 $0, $1, $2;"
        pairs = zip(*(self.scatter("i64", side, lanes) for side in (value, amount)), strict=True)
        shifted = [self.ptx(text, ["i64"], [v, self.cast("trunc", n, "i32")])[0] for v, n in pairs]
        return self.gather("i64", shifted)

    emit_shr = emit_shl

    def _is_read_only(self, node: Node) -> bool:
        root = node.args[0].root
        may_move = root not in self.function.written and not self.function.ordered_loads
        return root.type.holder == "global" and may_move

    def read(self, node: Node, pointer: Operand, guard: Operand | None) -> Operand:
        held, size = stored_type(node.type.dtype, node.type.lanes), node.attr.alignment
        word, words = _words(size)
        read_only = self._is_read_only(node)
        load = f"load {vector_of(word, words)}, {pointer}, align {size}"
        if guard is None:
            loaded = self.assign(vector_of(word, words), load + ", !invariant.load !1" * read_only)
        else:
            # Clearing only half of a register would cost a further instruction.
            clear = "".join(f"mov.b32 ${i}, 0; " for i in range(words))
            access = f"ld.{_space(node)}{f'.nc{self._fetch}' * read_only}{_shape(word, words)}"
            base, offset = self._address(node.args[0])
            text = f"{clear}@${words + 1} {access} {_braces(0, words)}, [${words}+{offset}];"
            parts = self.ptx(text, ["i32"] * words, [base, guard], ordered=not read_only)
            loaded = self.gather(word, [self.cast("trunc", part, word) for part in parts])
        return self.cast("bitcast", loaded, held)

    def write(self, node: Node, pointer: Operand, value: Operand, guard: Operand | None) -> None:
        word, words = _words(node.attr.alignment)
        value = self.cast("bitcast", value, vector_of(word, words))
        store = f"store {value}, {pointer}, align {node.attr.alignment}"
        if guard is None:
            self.do(store)
        else:
            register = "i16" if word == "i8" else word
            parts = [self.cast("zext", part, register) for part in self.scatter(word, value, words)]
            base, offset = self._address(node.args[0])
            text = f"@$1 st.{_space(node)}{_shape(word, words)} [$0+{offset}], {_braces(2, words)};"
            self.ptx(text, [], [base, guard, *parts], ordered=True)

    def widen_bfloat16(self, half: Operand, lanes: int) -> Operand:
        """A pair fills a register, and each half is one shift or one mask away from a float."""
        if lanes % 2:
            return super().widen_bfloat16(half, lanes)
        pairs = self.scatter(
            "i32", self.cast("bitcast", half, vector_of("i32", lanes // 2)), lanes // 2
        )
        singles = [
            self.ptx(text, ["float"], [pair])[0]
            for pair in pairs
            for text in ("shl.b32 $0, $1, 16;", "and.b32 $0, $1, 0xffff0000;")
        ]
        return self.gather("float", singles)

    def narrow_to_bfloat16(self, single: Operand, lanes: int) -> Operand:
        singles = self.scatter("float", single, lanes)
        if lanes % 2:
            halves = [self.ptx("cvt.rn.bf16.f32 $0, $1;", ["i16"], [one])[0] for one in singles]
            return self.gather("i16", halves)
        pairs = [
            self.ptx("cvt.rn.bf16x2.f32 $0, $2, $1;", ["i32"], singles[lane : lane + 2])[0]
            for lane in range(0, lanes, 2)
        ]
        return self.cast("bitcast", self.gather("i32", pairs), vector_of("i16", lanes))


def _limit(select: Node) -> str | None:
    """The instruction for where(x <= c, c, x) or where(x >= c, c, x), if zeros keep their sign."""
    condition, chosen, x = select.args
    bits = _constant_bits(chosen)
    if x.type.dtype is not f32 or condition.op != "le" or bits is None:
        return None
    if bits & ~_NEGATIVE_ZERO > _INFINITY:  # no x compares with a NaN
        return None
    left, right = condition.args
    if left is x and _constant_bits(right) == bits and bits != _NEGATIVE_ZERO:
        return "max"
    return "min" if right is x and _constant_bits(left) == bits and bits else None


def _constant_bits(node: Node) -> int | None:
    """Of a value that has one constant in every lane."""
    if node.op == "pick" and len(node.args) == 1:
        node = node.args[0]
    return node.attr[1] if node.op == "const" and isinstance(node.attr[1], int) else None


def _words(size: int) -> tuple[str, int]:
    """The registers that hold an access of `size` bytes."""
    return (f"i{8 * size}", 1) if size < 4 else ("i32", size // 4)


def _shape(word: str, words: int) -> str:
    return f"{f'.v{words}' if words > 1 else ''}.u{word[1:]}"


def _space(access: Node) -> str:
    return "shared" if access.args[0].type.holder == "local" else "global"


def _list(first: int, count: int) -> str:
    return f"{{{', '.join(f'${first + i}' for i in range(count))}}}"


def _braces(first: int, count: int) -> str:
    return f"${first}" if count == 1 else _list(first, count)
