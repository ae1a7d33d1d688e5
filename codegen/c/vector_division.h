/* Vectors of integers, divided by a constant. Each lane gets what `i64_div` and its like give.
 *
 * Compilers turn an unsigned division by a constant into a high multiplication and shifts, so all
 * cases are reduced to that one. U is the unsigned integer of T's width. */
#pragma once

#define TIR_DIVISION(T, U, N) TIR_DIVISION_(T, U, N, T##x##N, U##x##N)
#define TIR_DIVISION_(T, U, N, V, W)                                                            \
  /* Rounds down, for a divisor other than 0. For a negative x, that is ~(~x / by). */          \
  TIR_INLINE V V##_floor_div(V x, U by) {                                                       \
    if ((by & (by - 1)) == 0) return x >> __builtin_ctzll(by);                                  \
    const V sign = (T)-1 > 0 ? V##_splat(0) : x >> (8 * sizeof(T) - 1);                         \
    const W size = (W)(x ^ sign);                                                               \
    if (sizeof(T) > 1) return (V)(size / by) ^ sign;                                            \
    /* Bytes have no multiplication, so the even and the odd ones take turns in wider lanes. */ \
    typedef u16 Pairs __attribute__((vector_size(sizeof(V))));                                  \
    const Pairs even = ((Pairs)size & 0xff) / (u16)by, odd = ((Pairs)size >> 8) / (u16)by;      \
    return (V)(even | odd << 8) ^ sign;                                                         \
  }                                                                                             \
  TIR_INLINE V V##_floor_mod(V x, U by) {                                                       \
    if ((by & (by - 1)) == 0) return (V)((W)x & (U)(by - 1));                                   \
    const W quotient = (W)V##_floor_div(x, by);                                                 \
    /* A small remainder follows from the low 16 bits, whose products are the cheapest. */      \
    typedef u16 Halves __attribute__((vector_size(sizeof(V))));                                 \
    if (sizeof(T) > 2 && by <= 0xffff)                                                          \
      return (V)((W)((Halves)x - (Halves)quotient * (u16)by) & (U)0xffff);                      \
    return (V)((W)x - quotient * by);                                                           \
  }                                                                                             \
  TIR_INLINE V V##_div(V x, T by) {                                                             \
    if (by == 0) return V##_splat(0);                                                           \
    if (by > 0) return V##_floor_div(x, by);                                                    \
    const U size = -(U)by;                                                                      \
    return (V)((W)(V##_floor_mod(x, size) != 0) - (W)V##_floor_div(x, size));                   \
  }                                                                                             \
  TIR_INLINE V V##_mod(V x, T by) {                                                             \
    if (by == 0) return V##_splat(0);                                                           \
    if (by > 0) return V##_floor_mod(x, by);                                                    \
    const V rest = V##_floor_mod(x, -(U)by);                                                    \
    return rest + ((V)(rest != 0) & by);                                                        \
  }
