"""From codes to floats, without the hardware's slow integer conversion."""

import triton
import triton.language as tl

from lowbit.triton_kernels.formats.registers import interleave4
from lowbit.triton_kernels.interpreter import take_on_host, twin_of
from lowbit.triton_kernels.runtime.triton_private import has_fp8_conversion


@triton.jit
def bytes_under(words: tl.tensor, TOP: tl.constexpr, DTYPE: tl.constexpr) -> tl.tensor:
    """A float for each byte of `words`, whose highest byte is TOP, followed by that byte and then zeros.

    TOP sets the exponent so that the byte lands in the mantissa. Under 0x43 a byte q < 128 is 128 + q in float32 and
    bfloat16, and under 0x64 any byte is 1024 + q in float16.
    """
    # With the constant as prmt's second operand, ptxas spends a move on every selector.
    if DTYPE.primitive_bitwidth == 32:
        a, b, c, d = tl.inline_asm_elementwise(
            f"prmt.b32 $0, {TOP}, $4, 0x0411; prmt.b32 $1, {TOP}, $4, 0x0511;"
            f"prmt.b32 $2, {TOP}, $4, 0x0611; prmt.b32 $3, {TOP}, $4, 0x0711;",
            "=&r,=&r,=&r,=&r,r", [words], (tl.int32, tl.int32, tl.int32, tl.int32), is_pure=True, pack=1,
        )  # fmt: skip
    else:
        a, b, c, d = tl.inline_asm_elementwise(
            f"{{.reg .b32 pair; prmt.b32 pair, {TOP}, $4, 0x0504; mov.b32 {{$0, $1}}, pair;"
            f"prmt.b32 pair, {TOP}, $4, 0x0706; mov.b32 {{$2, $3}}, pair;}}",
            "=h,=h,=h,=h,r", [words], (tl.int16, tl.int16, tl.int16, tl.int16), is_pure=True, pack=1,
        )  # fmt: skip
    return interleave4(a, b, c, d).to(DTYPE, bitcast=True)


@twin_of(bytes_under)
@triton.jit
def _bytes_under(words: tl.tensor, TOP: tl.constexpr, DTYPE: tl.constexpr) -> tl.tensor:
    top_half = fields(words, 8) & 255 | TOP << 8
    return (top_half << 16 if DTYPE.primitive_bitwidth == 32 else top_half.to(tl.int16)).to(DTYPE, bitcast=True)


@triton.jit
def byte_of(word: tl.tensor, BYTE: tl.constexpr) -> tl.tensor:
    """One unsigned byte as float32. In this form it is a single instruction."""
    return tl.inline_asm_elementwise(
        f"{{.reg .b32 byte; bfe.u32 byte, $1, {8 * BYTE}, 8; cvt.rn.f32.u8 $0, byte;}}",
        "=f,r", [word], tl.float32, is_pure=True, pack=1,
    )  # fmt: skip


@twin_of(byte_of)
@triton.jit
def _byte_of(word: tl.tensor, BYTE: tl.constexpr) -> tl.tensor:
    return (word >> 8 * BYTE & 255).to(tl.float32)


@triton.jit
def fields(words: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    """The first four WIDTH-bit fields of each word, each with the higher bits still above it."""
    return interleave4(words, words >> WIDTH, words >> 2 * WIDTH, words >> 3 * WIDTH)


@triton.jit
def bytes_less(words: tl.tensor, ZERO: tl.constexpr) -> tl.tensor:
    """Each byte of `words` less ZERO, in float32."""
    # In the lowest mantissa byte of 2^23, a byte counts in ones.
    a, b, c, d = tl.inline_asm_elementwise(
        "prmt.b32 $0, 0x4B, $4, 0x0114; prmt.b32 $1, 0x4B, $4, 0x0115;"
        "prmt.b32 $2, 0x4B, $4, 0x0116; prmt.b32 $3, 0x4B, $4, 0x0117;",
        "=&r,=&r,=&r,=&r,r", [words], (tl.int32, tl.int32, tl.int32, tl.int32), is_pure=True, pack=1,
    )  # fmt: skip
    return interleave4(a, b, c, d).to(tl.float32, bitcast=True) - (2.0**23 + ZERO)


@twin_of(bytes_less)
@triton.jit
def _bytes_less(words: tl.tensor, ZERO: tl.constexpr) -> tl.tensor:
    return ((fields(words, 8) & 255) - ZERO).to(tl.float32)


@triton.jit
def e4m3_bytes(words: tl.tensor) -> tl.tensor:
    """Each byte of `words` as an E4M3 number, in float32."""
    if has_fp8_conversion():
        a, b, c, d = tl.inline_asm_elementwise(
            "{.reg .b16 low, high; .reg .b32 pair; mov.b32 {low, high}, $4;"
            "cvt.rn.f16x2.e4m3x2 pair, low; mov.b32 {$0, $1}, pair;"
            "cvt.rn.f16x2.e4m3x2 pair, high; mov.b32 {$2, $3}, pair;}",
            "=h,=h,=h,=h,r", [words], (tl.int16, tl.int16, tl.int16, tl.int16), is_pure=True, pack=1,
        )  # fmt: skip
        return interleave4(a, b, c, d).to(tl.float16, bitcast=True).to(tl.float32)
    else:
        return _e4m3_bytes(words)


@twin_of(e4m3_bytes)
@triton.jit
def _e4m3_bytes(words: tl.tensor) -> tl.tensor:
    return widen_float(fields(words, 8), "float8_e4m3fn")


@triton.jit
def pick_bytes(low: tl.tensor, high: tl.tensor, selector: tl.tensor) -> tl.tensor:
    """Four of the eight bytes of two words, numbered by the lowest four nibbles of `selector`.

    A nibble from 8 on gives that byte's sign bit eight times.
    """
    return tl.inline_asm_elementwise("prmt.b32 $0, $1, $2, $3;", "=r,r,r,r", [low, high, selector], tl.int32, True, 1)


@twin_of(pick_bytes)
@triton.jit
def _pick_bytes(low: tl.tensor, high: tl.tensor, selector: tl.tensor) -> tl.tensor:
    word = tl.zeros_like(selector)
    for BYTE in tl.static_range(4):
        nibble = selector >> 4 * BYTE
        byte = tl.where(nibble & 4 == 0, low, high) >> (nibble & 3) * 8 & 255
        word |= tl.where(nibble & 8 == 0, byte, (byte >> 7) * 255) << 8 * BYTE
    return word


@triton.jit
def widen_float(word: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """The float in the low bits of a word, as float32."""
    if DTYPE == "float32":
        return word.to(tl.float32, bitcast=True)
    elif DTYPE == "bfloat16":
        return (word << 16).to(tl.float32, bitcast=True)
    elif DTYPE == "float16":
        return word.to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32)
    elif DTYPE == "float8_e5m2":
        return widen_float(word << 8, "float16")
    else:  # with its exponent and mantissa in a float16's lowest places, E4M3 is 2^8 too small
        return tl.where(word & 127 == 127, float("nan"), 256.0 * widen_float(word << 24 >> 17 & 0xBF80, "float16"))


@triton.jit
def look_up(entry: tl.constexpr, block: tl.tuple, index: tl.tensor, N: tl.constexpr) -> tl.tensor:
    """`entry(block, index % 2**N.width, N)`. Each lane of a warp holds one entry, and a shuffle fetches it."""
    lane = tl.inline_asm_elementwise("mov.u32 $0, %laneid;", "=r", [], tl.int32, is_pure=True, pack=1)
    # A shuffle reads five bits of the index. The table repeats over the 32 lanes, so those above the code do no harm.
    own = entry(block, lane & N.mask, N)
    return tl.inline_asm_elementwise(
        "shfl.sync.idx.b32 $0, $1, $2, 31, -1;", "=f,f,r", [own, index], tl.float32, True, 1
    )


@twin_of(look_up)
@triton.jit
def _look_up(entry: tl.constexpr, block: tl.tuple, index: tl.tensor, N: tl.constexpr) -> tl.tensor:
    return entry(block, index & N.mask, N)


@triton.jit
def constant_entry(TABLE: tl.constexpr, index: tl.tensor) -> tl.tensor:
    """From a float32 table, as bytes. It is compiled into the kernel so that no launch has to bring it."""
    address = tl.inline_asm_elementwise(_table_code(TABLE), "=l", [], tl.int64, is_pure=True, pack=1)
    return gather(address.to(tl.pointer_type(tl.float32)), index)


@twin_of(constant_entry)
@triton.jit
def _constant_entry(TABLE: tl.constexpr, index: tl.tensor) -> tl.tensor:
    return take_on_host(TABLE.value, index)


@triton.constexpr_function
def _table_code(table: bytes) -> str:
    words = memoryview(table).cast("I").tolist()
    return f"{{.global .align 4 .b32 table[{len(words)}] = {{{', '.join(map(hex, words))}}}; mov.u64 $0, table;}}"


@triton.jit
def gather(table: tl.tensor, index: tl.tensor, PINNED: tl.constexpr = False) -> tl.tensor:
    """`table[index]`, with integers as int32. Unlike `tl.load`, it is never staged or relaid.

    If PINNED it is not moved down to its first use either.
    """
    if table.dtype.element_ty == tl.uint8:
        return tl.inline_asm_elementwise("ld.global.u8 $0, [$1];", "=r,l", [table + index], tl.int32, not PINNED, 1)
    elif table.dtype.element_ty == tl.uint16:
        return tl.inline_asm_elementwise("ld.global.u16 $0, [$1];", "=r,l", [table + index], tl.int32, not PINNED, 1)
    elif table.dtype.element_ty == tl.int32:
        return tl.inline_asm_elementwise("ld.global.s32 $0, [$1];", "=r,l", [table + index], tl.int32, not PINNED, 1)
    else:
        return tl.inline_asm_elementwise("ld.global.f32 $0, [$1];", "=f,l", [table + index], tl.float32, not PINNED, 1)


@twin_of(gather)
@triton.jit
def _gather(table: tl.tensor, index: tl.tensor, PINNED: tl.constexpr = False) -> tl.tensor:
    return tl.load(table + index).to(tl.float32 if table.dtype.element_ty == tl.float32 else tl.int32)


@triton.jit
def rounded_product(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """`a * b`, which a following addition cannot fuse with."""
    return tl.inline_asm_elementwise("mul.rn.f32 $0, $1, $2;", "=f,f,f", [a, b], tl.float32, is_pure=True, pack=1)


@twin_of(rounded_product)
@triton.jit
def _rounded_product(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return a * b
