"""WGSL functions for what the language lacks, or allows a driver to get wrong.

`wide` holds 64 bits: natively where the adapter has int64, else as a pair of words. A kernel gets only the functions
that it uses.
"""

import re

_NATIVE_WIDE = """
alias wide = u64;
fn wide_of(low: u32, high: u32) -> wide { return u64(low) | (u64(high) << 32u); }
fn low_of(a: wide) -> u32 { return u32(a); }
fn high_of(a: wide) -> u32 { return u32(a >> 32u); }
fn wide_add(a: wide, b: wide) -> wide { return a + b; }
fn wide_sub(a: wide, b: wide) -> wide { return a - b; }
fn wide_mul(a: wide, b: wide) -> wide { return a * b; }
fn wide_shl(a: wide, n: u32) -> wide { return a << n; }
fn wide_shr(a: wide, n: u32) -> wide { return a >> n; }
fn wide_lt(a: wide, b: wide) -> bool { return a < b; }
fn wide_eq(a: wide, b: wide) -> bool { return a == b; }
fn wide_div(a: wide, b: wide) -> wide { return a / b; }
"""

_PAIRED_WIDE = """
alias wide = vec2<u32>;
fn wide_of(low: u32, high: u32) -> wide { return wide(low, high); }
fn low_of(a: wide) -> u32 { return a.x; }
fn high_of(a: wide) -> u32 { return a.y; }
fn wide_add(a: wide, b: wide) -> wide { let low = a.x + b.x; return wide(low, a.y + b.y + u32(low < a.x)); }
fn wide_sub(a: wide, b: wide) -> wide { return wide(a.x - b.x, a.y - b.y - u32(a.x < b.x)); }
fn wide_mul(a: wide, b: wide) -> wide {
  let middle = (a.x >> 16u) * (b.x & 0xffffu) + (((a.x & 0xffffu) * (b.x & 0xffffu)) >> 16u);
  let other = (a.x & 0xffffu) * (b.x >> 16u) + (middle & 0xffffu);
  return wide(a.x * b.x, (a.x >> 16u) * (b.x >> 16u) + (middle >> 16u) + (other >> 16u) + a.x * b.y + a.y * b.x);
}
fn wide_shl(a: wide, n: u32) -> wide {
  let s = n & 31u;
  return select(wide(a.x << s, (a.y << s) | ((a.x >> 1u) >> (31u - s))), wide(0u, a.x << s), n >= 32u);
}
fn wide_shr(a: wide, n: u32) -> wide {
  let s = n & 31u;
  return select(wide((a.x >> s) | ((a.y << 1u) << (31u - s)), a.y >> s), wide(a.y >> s, 0u), n >= 32u);
}
fn wide_lt(a: wide, b: wide) -> bool { return (a.y < b.y) | ((a.y == b.y) & (a.x < b.x)); }
fn wide_eq(a: wide, b: wide) -> bool { return all(a == b); }
fn long_digit(top: u32, next: u32, b: u32) -> vec2<u32> {
  // One step of long division in base 65536, for top < b and b >= 2**31. Gives the digit and the remainder.
  let guess = top / (b >> 16u);
  let owed = guess * (b & 0xffffu);
  let rest = ((top - guess * (b >> 16u)) << 16u) | next;
  let excess = u32(rest < owed) + u32((rest < owed) & (owed - rest > b));
  return vec2<u32>(guess - excess, rest - owed + excess * b);
}
fn long_quotient(a: wide, b: u32) -> u32 {
  let first = long_digit(a.y, a.x >> 16u, b);
  return (first.x << 16u) | long_digit(first.y, a.x & 0xffffu, b).x;
}
fn wide_div(a: wide, b: wide) -> wide {
  // Hacker's Delight, 9-5. A loop here would use up the trips that a software driver allows a thread.
  if (b.y == 0u) {
    let n = countLeadingZeros(b.x);
    return wide(long_quotient(wide_shl(wide(a.x, a.y % b.x), n), b.x << n), a.y / b.x);
  }
  let n = countLeadingZeros(b.y);
  let under = max(long_quotient(wide_shr(a, 1u), wide_shl(b, n).y) >> (31u - n), 1u) - 1u;
  return wide(under + u32(!wide_lt(wide_sub(a, wide_mul(wide(under, 0u), b)), b)), 0u);
}
"""

_COMMON = """
fn word(bits: u32) -> u32 { return bits; }
fn number(bits: u32) -> f32 { return bitcast<f32>(bits); }
fn sealed(x: f32) -> f32 { return bitcast<f32>(bitcast<u32>(x) ^ zero); }
fn is_nan(x: f32) -> bool { return (bitcast<u32>(x) & 0x7fffffffu) > 0x7f800000u; }
fn is_negative(a: wide) -> bool { return high_of(a) >= 0x80000000u; }
fn wide_signed(x: i32) -> wide { return wide_of(bitcast<u32>(x), bitcast<u32>(x >> 31u)); }
fn wide_negated(a: wide, negate: bool) -> wide { return select(a, wide_sub(wide_of(0u, 0u), a), negate); }
fn wide_lt_signed(a: wide, b: wide) -> bool { return wide_lt(a, b) != (is_negative(a) != is_negative(b)); }
fn wide_shr_signed(a: wide, n: u32) -> wide { return select(wide_shr(a, n), ~wide_shr(~a, n), is_negative(a)); }
fn wide_rem(a: wide, b: wide) -> wide { return wide_sub(a, wide_mul(wide_div(a, b), b)); }
fn wide_div_signed(a: wide, b: wide) -> wide {
  let size = wide_div(wide_negated(a, is_negative(a)), wide_negated(b, is_negative(b)));
  return wide_negated(size, is_negative(a) != is_negative(b));
}
fn wide_rem_signed(a: wide, b: wide) -> wide { return wide_sub(a, wide_mul(wide_div_signed(a, b), b)); }
fn word_to_float(x: u32) -> f32 { return sealed(f32(x >> 16u) * 65536.0) + sealed(f32(x & 0xffffu)); }
fn wide_to_float(a: wide) -> f32 {
  // The top word, with one bit standing for all that is cut off, rounds as the whole would.
  let cut = 32u - countLeadingZeros(high_of(a));
  let top = wide_shr(a, cut);
  return word_to_float(low_of(top) | u32(!wide_eq(wide_shl(top, cut), a))) * bitcast<f32>((127u + cut) << 23u);
}
fn wide_to_float_signed(a: wide) -> f32 {
  return bitcast<f32>(bitcast<u32>(wide_to_float(wide_negated(a, is_negative(a)))) | (high_of(a) & 0x80000000u));
}
fn float_to_wide(x: f32) -> wide {
  let bits = bitcast<u32>(x);
  let power = (bits >> 23u) & 0xffu;
  let digits = wide_of((bits & 0x7fffffu) | 0x800000u, 0u);
  let size = select(wide_shl(digits, (power - 150u) & 63u), wide_shr(digits, min(150u - power, 63u)), power < 150u);
  return wide_negated(size, bits >= 0x80000000u);
}
fn exact_div(a: f32, b: f32) -> f32 {
  // WGSL allows 2.5 ULP. The integer remainder of the driver's guess at the digits tells how to round them.
  let x = bitcast<u32>(a);
  let y = bitcast<u32>(b);
  let top_power = (x >> 23u) & 0xffu;
  let bottom_power = (y >> 23u) & 0xffu;
  let bottom = (y & 0x7fffffu) | 0x800000u;
  let short = u32(((x & 0x7fffffu) | 0x800000u) < bottom);
  let top = ((x & 0x7fffffu) | 0x800000u) << short;
  let guess = u32(f32(top) / f32(bottom) * 8388608.0);
  let near = guess + bitcast<u32>(i32(round(f32(bitcast<i32>((top << 23u) - guess * bottom)) / f32(bottom))));
  let twice = 2 * bitcast<i32>((top << 23u) - near * bottom);
  let digits = near + u32(twice > i32(bottom)) - u32(twice < -i32(bottom));
  let power = top_power - bottom_power + 126u - short;
  let exact = bitcast<f32>(((power << 23u) + digits) | ((x ^ y) & 0x80000000u));
  // Drivers multiply by 1 / b, which they flush for a huge b, and infinity times that would be NaN.
  let divisor = select(b, bitcast<f32>((y & 0x80000000u) | 0x3f800000u), (top_power == 255u) & (bottom_power < 255u));
  return select(a / divisor, exact, (top_power - 1u < 254u) & (bottom_power - 1u < 254u) & (power < 254u));
}
fn exact_sqrt(a: f32) -> f32 {
  let x = bitcast<u32>(a);
  let even = 1u - ((x >> 23u) & 1u);
  let square = ((x & 0x7fffffu) | 0x800000u) << even;
  let guess = u32(sqrt(f32(square) * 8388608.0));
  let near = guess + bitcast<u32>(i32(round(f32(bitcast<i32>((square << 23u) - guess * guess)) / f32(2u * guess))));
  let rest = bitcast<i32>((square << 23u) - near * near);
  let digits = near + u32(rest > i32(near)) - u32(rest <= -i32(near));
  let exact = bitcast<f32>(((((x >> 23u) + 127u - even) / 2u - 1u) << 23u) + digits);
  return select(sqrt(a), exact, (x >> 23u) - 1u < 254u);
}
"""

# `mailbox` has a word for each thread. Every thread of the block must call these together.
_THROUGH_MEMORY = """
fn mailed(value: u32, sender: u32) -> u32 {
  mailbox[thread] = value;
  workgroupBarrier();
  let received = mailbox[sender];
  workgroupBarrier();
  return received;
}
fn mailed_ballot(vote: bool) -> u32 {
  mailbox[thread] = u32(vote) << (thread & 31u);
  workgroupBarrier();
  var votes = 0u;
  for (var other = thread & ~31u; other <= (thread | 31u); other += 8u) {
    votes |= mailbox[other] | mailbox[other + 1u] | mailbox[other + 2u] | mailbox[other + 3u];
    votes |= mailbox[other + 4u] | mailbox[other + 5u] | mailbox[other + 6u] | mailbox[other + 7u];
  }
  workgroupBarrier();
  return votes;
}
"""
_WITHOUT_SUBGROUPS = """
fn warp_shuffle(value: u32, distance: u32) -> u32 { return mailed(value, thread ^ distance); }
fn ballot(vote: bool) -> u32 { return mailed_ballot(vote); }
"""
# A driver picks the size of subgroups for each kernel, so the kernel has to ask.
_WITH_SUBGROUPS = """
fn warp_shuffle(value: u32, distance: u32) -> u32 {
  if (distance < subgroup_threads) { return subgroupShuffleXor(value, distance); }
  return mailed(value, thread ^ distance);
}
fn ballot(vote: bool) -> u32 {
  if (subgroup_threads >= 32u) { return subgroupBallot(vote)[(thread % subgroup_threads) / 32u]; }
  return mailed_ballot(vote);
}
"""


def needed_functions(body: str, features: frozenset[str]) -> str:
    """The definitions that `body` needs, directly or through others."""
    library = _COMMON + _THROUGH_MEMORY + (_NATIVE_WIDE if "int64" in features else _PAIRED_WIDE)
    library += _WITH_SUBGROUPS if "subgroups" in features else _WITHOUT_SUBGROUPS
    definitions = {text.split()[1].split("(")[0]: text for text in re.split(r"\n+(?=fn |alias )", library.strip())}
    used: dict[str, str] = {}
    pending = [body]
    while pending:
        for name in sorted(definitions.keys() & set(re.findall(r"[a-z_]+", pending.pop())) - used.keys()):
            used[name] = definitions[name]
            pending.append(used[name])
    return "".join(f"{text}\n" for text in used.values())
