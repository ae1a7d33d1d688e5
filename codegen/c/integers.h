/* Python's integers, where 64 bits may not hold them.
 *
 * scalars.h includes this file, and passes/integers.py decides where its functions are used. */
#pragma once

typedef __int128_t tir_wide;
typedef __uint128_t tir_unsigned_wide;

TIR_INLINE tir_wide tir_wide_of(i64 high, u64 low) {
  return (tir_wide)((tir_unsigned_wide)high << 64 | low);
}
TIR_INLINE i64 tir_wide_low(tir_wide a) { return (i64)(u64)a; }
TIR_INLINE int tir_wide_is_narrow(tir_wide a) { return a == tir_wide_low(a); }
TIR_INLINE i64 tir_wide_clamp(tir_wide a) {
  if (tir_wide_is_narrow(a)) return tir_wide_low(a);
  return a < 0 ? -0x7fffffffffffffffll - 1 : 0x7fffffffffffffffll;
}
TIR_INLINE f64 tir_wide_float(tir_wide a) {
  return tir_wide_is_narrow(a) ? (f64)tir_wide_low(a) : (f64)a;
}
TIR_INLINE i64 tir_wide_compare(tir_wide a, tir_wide b) { return (a > b) - (a < b); }

/* These wrap, so they give the low 128 bits of the result from those of the operands. */

TIR_INLINE tir_wide tir_wide_add(tir_wide a, tir_wide b) {
  return (tir_wide)((tir_unsigned_wide)a + b);
}
TIR_INLINE tir_wide tir_wide_sub(tir_wide a, tir_wide b) {
  return (tir_wide)((tir_unsigned_wide)a - b);
}
TIR_INLINE tir_wide tir_wide_mul(tir_wide a, tir_wide b) {
  return (tir_wide)((tir_unsigned_wide)a * b);
}
TIR_INLINE tir_wide tir_wide_neg(tir_wide a) { return tir_wide_sub(0, a); }
TIR_INLINE tir_wide tir_wide_and(tir_wide a, tir_wide b) { return a & b; }
TIR_INLINE tir_wide tir_wide_or(tir_wide a, tir_wide b) { return a | b; }
TIR_INLINE tir_wide tir_wide_xor(tir_wide a, tir_wide b) { return a ^ b; }
TIR_INLINE tir_wide tir_wide_not(tir_wide a) { return ~a; }
TIR_INLINE tir_wide tir_wide_left(tir_wide a, tir_wide by) {
  return by < 0 || by > 127 ? 0 : (tir_wide)((tir_unsigned_wide)a << (int)by);
}
TIR_INLINE tir_wide tir_wide_pow(tir_wide base, tir_wide exponent) {
  if (exponent < 0) return base == 1 || base == -1 ? (exponent & 1 ? base : 1) : 0;
  tir_wide result = 1;
  for (; exponent; exponent >>= 1, base = tir_wide_mul(base, base))
    result = tir_wide_mul(result, exponent & 1 ? base : 1);
  return result;
}

/* These need their operands whole. Dividing 128 bits is a call, so small operands go round it. */

TIR_INLINE tir_wide tir_wide_right(tir_wide a, tir_wide by) {
  return a >> (by < 0 || by > 127 ? 127 : (int)by);
}
TIR_INLINE tir_wide tir_wide_abs(tir_wide a) { return a < 0 ? tir_wide_neg(a) : a; }
TIR_INLINE tir_wide tir_wide_min(tir_wide a, tir_wide b) { return a < b ? a : b; }
TIR_INLINE tir_wide tir_wide_max(tir_wide a, tir_wide b) { return a > b ? a : b; }
TIR_INLINE tir_wide tir_wide_div(tir_wide a, tir_wide b) {
  if (b == 0 || b == -1) return tir_wide_mul(a, b);
  if (tir_wide_is_narrow(a) && tir_wide_is_narrow(b))
    return i64_div(tir_wide_low(a), tir_wide_low(b));
  return a / b - (a % b != 0 && (a ^ b) < 0);
}
TIR_INLINE tir_wide tir_wide_mod(tir_wide a, tir_wide b) {
  if (b == 0 || b == -1) return 0;
  if (tir_wide_is_narrow(a) && tir_wide_is_narrow(b))
    return i64_mod(tir_wide_low(a), tir_wide_low(b));
  const tir_wide rest = a % b;
  return rest != 0 && (a ^ b) < 0 ? rest + b : rest;
}

/* `base ** exponent % divisor`, where the base and the divisor have 64 bits. */
TIR_INLINE tir_wide tir_wide_pow_mod(tir_wide base, tir_wide exponent, tir_wide divisor) {
  tir_wide result = tir_wide_mod(exponent < 0 ? tir_wide_pow(base, exponent) : 1, divisor);
  for (; exponent > 0; exponent >>= 1, base = tir_wide_mod(base * base, divisor))
    if (exponent & 1) result = tir_wide_mod(result * base, divisor);
  return result;
}
